"""Explain a pasted error, a job's log or a saved notebook."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nbmem import log_parsers
from nbmem.diagnosis.from_log.explanation import explain_message
from nbmem.inquiry.notebook_file import CellOutput
from nbmem.model.explanation import Explanation


def explain_text(text: str | Iterable[str]) -> Explanation:
    """`text` may come in chunks, of which only a few are ever held."""
    return explain_message(log_parsers.read(text))


def explain_outputs(outputs: Sequence[CellOutput]) -> Explanation:
    """Explains all cells' outputs together: a reading in one may explain an error in another."""
    # The last error is the one that was run last, wherever its cell stands.
    ordered = sorted(outputs, key=lambda output: output.execution_count or 0)
    explanation = explain_text(output.text + "\n" for output in ordered)
    if explanation.kind in ("snapshot", "none"):
        return explanation
    for output in reversed(ordered):
        message = log_parsers.read(output.text)
        if message.kind == explanation.kind and message.facts.items() <= explanation.facts.items():
            count = output.execution_count
            where = f"cell {count}" if count else f"code cell {output.position} from the top"
            title = f"{explanation.title} in {where}"
            return replace(explanation, title=title, execution_count=count)
    return explanation
