"""When the guard acts, and what it saw."""

from dataclasses import dataclass
from typing import Literal

from nbmem.model.readings import Headroom
from nbmem.model.sizes import MIB

GuardMode = Literal["on", "warn", "off"]

Reason = Literal["growing", "bound", "neighbour", "swapping"]


@dataclass(frozen=True, slots=True)
class Alarm:
    reason: Reason
    room: Headroom
    added: int
    """What the kernel and its workers have gained since the cell began."""
    strike: int = 0
    """0 is a warning. From 1 up the cell is to stop, and has been told so that many times."""
    bound: int | None = None
    """The cell's `--limit`."""
    requested: int | None = None
    """The size of the allocation that was refused, if one was."""
    stopped_workers: int = 0


def safety_margin(limit: int) -> int:
    """The room at which a growing cell is stopped.

    384 MiB covers 20 ms at the fastest allocation measured. Small limits give up less, so that
    work which needs 80% of them is left alone; 40 MiB is for the traceback and the explanation.
    """
    return min(384 * MIB, max(limit // 10, 40 * MIB), limit // 7)


def has_ample_swap(room: Headroom) -> bool:
    """With less than this, swap only adds a minute of thrashing before the same kill."""
    return room.swap_free >= room.limit // 2
