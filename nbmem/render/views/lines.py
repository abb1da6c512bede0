"""A cell's source, with growth and peak beside each line."""

import itertools
import re
from collections.abc import Mapping, Sequence

from nbmem.model.cells import CellRecord, LineUse
from nbmem.model.findings import Role
from nbmem.model.sizes import MIB, format_change
from nbmem.render.blocks import Block, Heading, MeterCell, Prose, Row, Table, TableCell, Verbatim

_MAX_ROWS = 60
_SOURCE_WIDTH = 60


def line_blocks(record: CellRecord) -> list[Block]:
    if not record.lines:
        return []
    uses = [*record.lines, *record.called_lines]
    scale = max(MIB, *map(_movement, uses))
    blocks: list[Block] = [_table(_cell_texts(record), record.lines, scale)]
    for count, group in itertools.groupby(record.called_lines, lambda use: use.execution_count):
        called = list(group)
        if any(_movement(use) >= MIB for use in called):
            blocks.append(Heading(f"Called in {f'cell {count}' if count else 'another cell'}"))
            blocks.append(_table({use.line: use.source for use in called}, called, scale))
    legend = ["Growth is summed over a line's passes; its peak is the highest rise in one pass."]
    if any(use.estimated and _movement(use) >= MIB for use in uses):
        legend.append("≈ marks a line that was sampled, to keep the cell fast.")
    if any((use.gpu_peak or 0) >= MIB and not use.gpu_peak_exact for use in uses):
        legend.append("≥ marks a peak that may have been higher.")
    return [*blocks, Prose(" ".join(legend), muted=True)]


def _cell_texts(record: CellRecord) -> dict[int, str]:
    """Returns the cell's lines, with those that did not run unless the magic got other text."""
    whole = dict(enumerate(re.split(r"\r\n?|\n", record.source.rstrip()), 1))
    if all(whole.get(use.line, "").rstrip() == use.source.rstrip() for use in record.lines):
        return {n: text for n, text in whole.items() if text.strip() and "%%memwatch" not in text}
    return {use.line: use.source for use in record.lines}


def _table(texts: Mapping[int, str], uses: Sequence[LineUse], scale: int) -> Table:
    by_number = {use.line: use for use in uses}
    numbers = list(texts)
    if len(numbers) > _MAX_ROWS:
        moved = [use.line for use in sorted(uses, key=_movement) if _movement(use) >= MIB]
        numbers = sorted(moved[-_MAX_ROWS:]) or numbers[:_MAX_ROWS]
    rows: list[Row] = [
        [
            str(number),
            *_figures(by_number.get(number) or LineUse(number, 0, 0), scale),
            Verbatim(texts.get(number, "").rstrip().expandtabs(4), _SOURCE_WIDTH),
        ]
        for number in numbers
    ]
    return Table([">Line", ">RAM growth", ">Peak", ">GPU growth", ">Peak", ""], rows)


def _figures(use: LineUse, scale: int) -> Row:
    about = "≈ " * use.estimated

    def figure(size: int | None, mark: str, role: Role) -> TableCell:
        if size is None or abs(size) < MIB:
            return ""
        return MeterCell(
            mark + format_change(size), abs(size) / scale, role if size > 0 else "others"
        )

    return [
        figure(use.growth, about, "own"),
        figure(use.peak, about, "cache"),
        figure(use.gpu_growth, about, "overhead"),
        figure(use.gpu_peak, about if use.gpu_peak_exact else "≥ ", "cache"),
    ]


def _movement(use: LineUse) -> int:
    return max(abs(use.growth), use.peak, abs(use.gpu_growth or 0), use.gpu_peak or 0)
