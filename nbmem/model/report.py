"""What `%nbmem report` and `nbmem run --report` write. docs/reports.md describes its JSON."""

from dataclasses import dataclass
from typing import NamedTuple

from nbmem.model.cells import CellRecord, Point
from nbmem.model.holders import Holder
from nbmem.model.readings import Status
from nbmem.model.runs import Run
from nbmem.model.value import Value

FORMAT = 1


class StatusSample(NamedTuple):
    time: float
    status: Status


@dataclass(frozen=True, slots=True)
class Report(Value):
    format: int
    notebook: str | None
    created: float
    status: Status | None
    """At the end. None if the kernel died."""
    timeline: tuple[Point, ...]
    cells: tuple[CellRecord, ...]
    holders: tuple[Holder, ...]
    run: Run | None = None
