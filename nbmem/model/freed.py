"""What `free` did, and what came of it."""

from dataclasses import dataclass

from nbmem.model.findings import Finding
from nbmem.model.holders import Holder
from nbmem.model.value import Shown, Value


@dataclass(frozen=True, slots=True)
class FreeStep(Value):
    name: str
    ram: int | None
    """Measured bytes. A dry run has a forecast, or None where only doing it would tell."""
    gpu: int | None
    cost: str | None = None
    error: str | None = None
    estimated: bool = False
    """The forecast rests on an estimate of native memory."""
    cluster: int = 0


@dataclass(frozen=True, slots=True)
class Freed(Value, Shown):
    ram: int
    """How far the resident size fell. Zero in a dry run."""
    gpu: int
    """What went back to the driver, over all GPUs. Zero in a dry run."""
    steps: tuple[FreeStep, ...]
    dry_run: bool = False
    findings: tuple[Finding, ...] = ()
    """`still-held`, for each deleted name whose memory something else keeps."""
    remaining: tuple[Holder, ...] = ()
    notes: tuple[str, ...] = ()
    unused: tuple[Holder, ...] | None = None
    """What `--unused` found. Each has an `unread-variable` among the findings."""
    cluster: int = 0
    """How far what Dask and Spark store fell. Zero in a dry run."""
