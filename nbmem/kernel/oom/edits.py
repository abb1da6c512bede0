"""Finds the cell, and the exact text in it, that each remedy's code is to replace."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nbmem.kernel.holders import cell_source
from nbmem.kernel.oom.failing_code import FailingCode
from nbmem.model.explanation import Explanation
from nbmem.model.findings import Remedy

_CELLS_SEARCHED = 1000
_NEIGHBOURS = (-2, -1, 0, 1, 2)


class _Place(NamedTuple):
    likeness: int
    """How many of the lines around it are those around a line that was running."""
    cell: int
    start: int
    end: int
    indent: str


def with_edits(
    explanation: Explanation, code: FailingCode, inputs: Sequence[str], failed: int | None
) -> Explanation:
    """`inputs` are the cells by execution count, and `failed` is the failed one's count."""
    cells = dict(list(enumerate(inputs))[-_CELLS_SEARCHED:])

    def located(remedy: Remedy) -> Remedy:
        if remedy.code and not remedy.replaces:
            remedy = _as_new_value(remedy, remedy.code, cells, failed)
        return _located(remedy, code, cells) if remedy.replaces else remedy

    findings = (replace(f, remedies=tuple(map(located, f.remedies))) for f in explanation.findings)
    return replace(explanation, findings=tuple(findings))


def _as_new_value(remedy: Remedy, code: str, cells: dict[int, str], failed: int | None) -> Remedy:
    """Turns `batch_size = 64` into an edit of the cell's own assignment, which would undo it."""
    first, _, rest = code.partition("\n")
    match cell_source.parse(first).body:
        case [ast.Assign(targets=[ast.Name(id=name)], value=value)]:
            pass
        case _:
            return remedy
    if any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value)):
        return remedy
    for count in (count for count in reversed(cells) if name in cells[count]):
        if assignments := _assignments(cells[count], name):
            # An earlier cell is edited only if it has nothing else: rerunning it may load a model.
            is_settings = all(map(_is_setting, cell_source.parse(cells[count]).body))
            if count == failed or (is_settings and rest in cells.get(failed or 0, "")):
                return replace(remedy, code=first, replaces=assignments[-1], in_cell=count)
            break
    return remedy


def _assignments(source: str, name: str) -> list[str]:
    texts = []
    for node in cell_source.outside_functions(cell_source.parse(source)):
        if isinstance(node, ast.Assign) and list(map(ast.unparse, node.targets)) == [name]:
            texts.append(cell_source.text_of(source, node))
    return [text for text in texts if text.startswith(name)]


def _is_setting(node: ast.stmt) -> bool:
    return not any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def _located(remedy: Remedy, code: FailingCode, cells: dict[int, str]) -> Remedy:
    old, new = remedy.replaces or "", remedy.code or ""
    searched = {remedy.in_cell: cells[remedy.in_cell]} if remedy.in_cell else cells
    places = [p for count, source in searched.items() for p in _places(old, source, count, code)]
    if not places:  # it stands in a file
        return replace(remedy, replaces=None, in_cell=None)
    _, count, start, end, indent = max(places)
    source = cells[count]
    before = source[source.rfind("\n", 0, start) + 1 : start]
    if before.strip() and new.startswith("with "):  # a block cannot follow `for ...:` or `;`
        if not before.rstrip().endswith(":") or source[end:].lstrip(" ").startswith(";"):
            return replace(remedy, replaces=None, in_cell=None)
        start, indent = start - len(before.lstrip()), indent + "    "
        new = f"{before.strip()}\n{new}"
    new, widened = new.replace("\n", "\n" + indent), start
    while source.count(source[widened:end]) > 1:  # take in earlier lines until it is unique
        if widened == 0:
            new, end = new + source[end:], len(source)
        widened = source.rfind("\n", 0, max(0, widened - 1)) + 1
    new = source[widened:start] + new
    return replace(remedy, code=new, replaces=source[widened:end], in_cell=count)


def _places(statement: str, source: str, count: int, code: FailingCode) -> list[_Place]:
    """Returns where the statement stands whole, at any indentation."""
    lines = [line.strip() for line in statement.splitlines()]
    if lines[0] not in source:
        return []
    text = r"[ \t]*\r?\n[ \t]*".join(map(re.escape, lines))
    pattern = rf"(?m)^([ \t]*)(?:[^#\n]*[;:] *|%\w+ +)??({text})[ \t]*(?=[;#\r]|$)"
    places = []
    for match in re.finditer(pattern, source):
        around = _around(source, source.count("\n", 0, match.start()) + 1)
        running = (_around(site.source, site.line) for site in code.user_sites)
        likeness = max((len(around & other) for other in running), default=0)
        places.append(_Place(likeness, count, *match.span(2), match[1]))
    return places


def _around(source: str, line: int) -> set[tuple[int, str]]:
    lines = dict(enumerate(source.splitlines(), 1))
    return {(step, lines.get(line + step, "").strip()) for step in _NEIGHBOURS}
