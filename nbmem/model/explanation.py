"""Why memory ran out."""

from dataclasses import dataclass, field
from typing import Literal

from nbmem.model.findings import Finding, Slice
from nbmem.model.value import Shown, Value

Kind = Literal["gpu_oom", "host_oom", "oom_kill", "shm_exhausted", "snapshot", "none"]
Cause = Literal[
    "live_tensors",
    "fragmentation",
    "other_processes",
    "non_framework",
    "process_limit",
    "request_too_large",
]


@dataclass(frozen=True, slots=True)
class Division(Value):
    """How some memory divides up: a bar with a caption."""

    title: str
    slices: tuple[Slice, ...]


@dataclass(frozen=True, slots=True)
class Explanation(Value, Shown):
    kind: Kind
    origin: str | None
    """The program that reported it."""
    title: str
    """The event: `GPU 0 ran out of memory in cell 14, line 3`."""
    facts: dict[str, int] = field(default_factory=dict)
    causes: tuple[Cause, ...] = ()
    """Primary first."""
    findings: tuple[Finding, ...] = ()
    figures: tuple[str, ...] = ()
    """Sentences under the title: `Asked for 2.0 GiB; 0.6 GiB was free.`"""
    divisions: tuple[Division, ...] = ()
    execution_count: int | None = None
    line: int | None = None
    repeats: int = 0
    """How many times in a row the same error was explained before this one."""
