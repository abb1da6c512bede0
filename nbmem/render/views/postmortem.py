"""The card that the next kernel shows after a death."""

import time

from nbmem.model.holders import size_in_words
from nbmem.model.postmortem import PostMortem
from nbmem.model.sizes import format_seconds
from nbmem.render.blocks import (
    Block,
    Card,
    Chart,
    Code,
    Heading,
    Prose,
    Row,
    Table,
    Verbatim,
)
from nbmem.render.views.findings import finding_blocks

_CONTEXT_LINES = 3


def view(report: PostMortem) -> Card:
    when = time.strftime("%d %b %H:%M", time.localtime(report.time))
    certainty = "cause unknown" if report.certainty == "unknown" else report.certainty
    blocks: list[Block] = [Heading(report.title, f"{certainty}; {when}")]
    if report.source:
        blocks.append(Code(_excerpt(report.source, report.line)))
    if len(report.timeline) > 1:
        points = [(point.seconds, point.ram) for point in report.timeline]
        start = f"{format_seconds(-points[0][0])} before"
        blocks.append(Chart("RAM", points, start, "the end", report.limit))
    if holders := report.holders:
        rows: list[Row] = [
            [Verbatim(h.name), Verbatim(h.description), size_in_words(h.ram, h.at_least)]
            for h in holders
        ]
        blocks.append(Table(["Largest holders before that", "", ">RAM"], rows))
    for finding in report.findings:
        blocks += finding_blocks(finding)
    return Card([*blocks, *(Prose(note, muted=True) for note in report.notes)], "error")


def _excerpt(source: str, line: int | None) -> str:
    lines = source.lstrip("\r\n").splitlines()
    first = max(0, (line or 0) - _CONTEXT_LINES - 1)
    shown = list(enumerate(lines, 1))[first : first + 2 * _CONTEXT_LINES + 1]
    return "\n".join(f"{'→' if n == line else ' '} {n:>2}  {text[:120]}" for n, text in shown)
