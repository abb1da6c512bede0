"""What the doctor found. It holds no command line and no environment, so it can be shared."""

from dataclasses import dataclass

from nbmem.model.findings import Finding, Slice
from nbmem.model.gpus import Gpu, GpuProcess
from nbmem.model.machine import HostMemory, Probe, Process, SharedMemory
from nbmem.model.readings import Ram
from nbmem.model.value import Shown, Value


@dataclass(frozen=True, slots=True)
class CheckedGpu(Gpu):
    processes: tuple[GpuProcess, ...] | None = None
    is_exclusive: bool | None = None
    """Its compute mode admits one process at a time."""
    probe: Probe | None = None


@dataclass(frozen=True, slots=True)
class Gap(Value):
    """Something that cannot be read or measured here."""

    what: str
    command: str | None = None
    """What would show it."""


@dataclass(frozen=True, slots=True)
class Checkup(Value, Shown):
    findings: tuple[Finding, ...]
    environment: str
    host: HostMemory
    account: tuple[Slice, ...]
    """The host's RAM, divided without remainder."""
    ram: Ram
    """The limit that binds. Outside a kernel, `used` is the doctor's own size."""
    limit_from: str
    """The file or variable that sets the limit."""
    shm: SharedMemory | None = None
    processes: tuple[Process, ...] = ()
    """The largest few."""
    gpus: tuple[CheckedGpu, ...] = ()
    gaps: tuple[Gap, ...] = ()
