"""Cells' records as one flat table, for a DataFrame and for CSV."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Literal, NamedTuple

from nbmem.model.cells import CellRecord

_COURSE = ("before", "after", "growth", "peak", "peak_exact")


class TableColumn(NamedTuple):
    name: str
    dtype: Literal["Int64", "float64", "boolean", "object"]
    """As pandas names it."""
    values: list[object]


def columns(records: Sequence[CellRecord]) -> list[TableColumn]:
    indices = sorted({gpu.index for record in records for gpu in record.gpus})
    table = [
        TableColumn("execution_count", "Int64", [r.execution_count for r in records]),
        TableColumn("cell_id", "object", [r.cell_id for r in records]),
        TableColumn("status", "object", [r.status for r in records]),
        TableColumn("started", "object", [_timestamp(r.started) for r in records]),
        TableColumn("seconds", "float64", [r.seconds for r in records]),
        *_figures("ram", _COURSE, [r.ram for r in records]),
        TableColumn("tree_peak", "Int64", [r.tree_peak for r in records]),
    ]
    for index in indices:
        uses = [next((gpu for gpu in r.gpus if gpu.index == index), None) for r in records]
        table += _figures(f"gpu{index}", (*_COURSE, "reserved", "process"), uses)
    for kind in sorted({use.kind for record in records for use in record.clusters}):
        on_cluster = [next((use for use in r.clusters if use.kind == kind), None) for r in records]
        table += _figures(kind, ("before", "after", "peak", "limit"), on_cluster)
    return [
        *table,
        TableColumn("findings", "object", [" ".join(f.code for f in r.findings) for r in records]),
        TableColumn("source", "object", [r.source for r in records]),
    ]


def _figures(prefix: str, names: Sequence[str], uses: Sequence[object]) -> Iterator[TableColumn]:
    for name in names:
        values: list[object] = [use and getattr(use, name) for use in uses]
        yield TableColumn(
            f"{prefix}_{name}", "boolean" if name == "peak_exact" else "Int64", values
        )


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")
