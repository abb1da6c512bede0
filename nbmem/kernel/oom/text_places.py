"""Finds a statement in a cell's text, and makes one replacement of several changes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbmem.kernel.oom.failing_code import Site

_NEIGHBOURS = (-2, -1, 0, 1, 2)


class Change(NamedTuple):
    start: int
    end: int
    text: str


class Place(NamedTuple):
    likeness: int
    """How many of the lines around it are those around a line that was running."""
    cell: int
    start: int
    end: int
    indent: str


def find(statement: str, cells: Mapping[int, str], running: Sequence[Site]) -> list[Place]:
    """Returns where the statement stands whole, at any indentation: the likeliest first."""
    lines = [line.strip() for line in statement.splitlines()]
    text = r"[ \t]*\r?\n[ \t]*".join(map(re.escape, lines))
    pattern = rf"(?m)^([ \t]*)(?:[^#\n]*[;:] *|%\w+ +)??({text})[ \t]*(?=[;#\r]|$)"
    running_lines = [_around(site.source, site.line) for site in running]
    places = []
    for count, source in cells.items():
        for match in re.finditer(pattern, source) if lines[0] in source else ():
            around = _around(source, source.count("\n", 0, match.start()) + 1)
            likeness = max((len(around & other) for other in running_lines), default=0)
            places.append(Place(likeness, count, *match.span(2), match[1]))
    return sorted(places, reverse=True)


def change_at(place: Place, source: str, new: str) -> Change | None:
    """Indents the new text. More than one line cannot follow `for ...:`, nor a block a `;`."""
    _, _, start, end, indent = place
    before = source[source.rfind("\n", 0, start) + 1 : start].strip()
    if before.endswith(":") and "\n" in new and not source[end:].lstrip(" ").startswith(";"):
        start, indent = source.rfind(before, 0, start), indent + "    "
        new = f"{before}\n{new}"
    elif before and new.startswith("with "):
        return None
    return Change(start, end, new.replace("\n", "\n" + indent))


def trimmed(source: str, change: Change) -> Change:
    """Leaves out the lines at either end that stay as they are."""
    start, end, text = change
    old, new = source[start:end].split("\n"), text.split("\n")
    while old[1:] and new[1:] and old[0] == new[0]:
        start += len(old.pop(0)) + 1
        del new[0]
    while old[1:] and new[1:] and old[-1] == new[-1]:
        end -= len(old.pop()) + 1
        del new[-1]
    return Change(start, end, "\n".join(new))


def applied(source: str, changes: Sequence[Change], start: int, end: int) -> str:
    """Returns that part of the source, changed."""
    parts = []
    for change in sorted(change for change in changes if start <= change.start <= end):
        parts += [source[start : change.start], change.text]
        start = change.end
    return "".join(parts) + source[start:end]


def as_one(source: str, changes: Sequence[Change]) -> tuple[str, str]:
    """Returns a text that stands once in the source, and what is to take its place."""
    start, end = min(c.start for c in changes), max(c.end for c in changes)
    if any(change.start == change.end == end for change in changes):
        end = (source + "\n").index("\n", end)
    while source.count(source[start:end]) > 1:  # take in earlier lines until it is unique
        end = end if start else len(source)
        start = source.rfind("\n", 0, max(0, start - 1)) + 1
    return source[start:end], applied(source, changes, start, end)


def offset_of(source: str, line: int, column: int = 0) -> int:
    """Columns count the bytes of UTF-8."""
    lines = [*source.splitlines(keepends=True), ""]
    row = min(line, len(lines)) - 1
    return sum(map(len, lines[:row])) + len(lines[row].encode()[:column].decode(errors="ignore"))


def _around(source: str, line: int) -> set[tuple[int, str]]:
    lines = dict(enumerate(source.splitlines(), 1))
    return {(step, lines.get(line + step, "").strip()) for step in _NEIGHBOURS}
