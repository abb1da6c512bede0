"""Fits an explanation to its occasion: where the error happened, and whether it is a repeat."""

from dataclasses import replace

from nbmem.model.explanation import Explanation
from nbmem.model.oom import Place


def placed(explanation: Explanation, place: Place) -> Explanation:
    """Adds ` in cell 14, line 3` to its title."""
    count, line = place.execution_count, None if place.file else place.line
    where = f" in cell {count}" if count else " in this cell" if line else ""
    if place.line:
        where += f", at line {place.line} of `{place.file}`" if place.file else f", line {line}"
    return replace(explanation, title=explanation.title + where, execution_count=count, line=line)


def not_about_memory(error_type: str) -> Explanation:
    return Explanation("none", None, f"This {error_type} is not about memory")


def as_repeat(new: Explanation, last: Explanation) -> Explanation:
    """A rerun's is brief, unless it has news."""
    news = {finding.code for finding in new.findings} - {finding.code for finding in last.findings}
    if news or (new.kind, new.causes[:1]) != (last.kind, last.causes[:1]):
        return new
    return replace(new, repeats=last.repeats + 1)
