"""The memory of a Dask or Spark cluster."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from nbmem.model.findings import Slice
from nbmem.model.value import Value

ClusterKind = Literal["dask", "spark"]


@dataclass(frozen=True, slots=True)
class ClusterWorker(Value):
    """A Dask worker, or a Spark executor."""

    name: str
    used: int
    limit: int | None

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster(Value):
    """One reading. All figures are None while the cluster does not answer."""

    kind: ClusterKind
    name: str
    """The scheduler's address, or Spark's master."""
    used: int | None = None
    """Dask's workers' resident sizes; Spark's storage memory."""
    limit: int | None = None
    managed: int | None = None
    """Of `used`, the results and caches that the engine knows of."""
    spilled: int | None = None
    stored: int | None = None
    """All results and caches, with the spilled ones where those are known."""
    workers: int | None = None
    fullest: ClusterWorker | None = None
    is_in_kernel: bool = False
    """Its workers are threads of the kernel."""

    @property
    def unmanaged(self) -> int | None:
        return None if self.used is None or self.managed is None else self.used - self.managed

    def slices(self) -> tuple[Slice, ...]:
        if self.used is None:
            return ()
        return (
            Slice("results" if self.kind == "dask" else "cached", self.managed or 0, "own"),
            Slice("unmanaged", self.unmanaged or 0, "overhead"),
            Slice("free", max(0, (self.limit or 0) - self.used), "free"),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterUse(Value):
    """The course of a cluster's `used` during a cell. The peak is sampled."""

    kind: ClusterKind
    name: str
    before: int | None = None
    after: int | None = None
    peak: int | None = None
    limit: int | None = None
    kept: int | None = None
    """How far `stored` has risen since the last cell ended: `persist` returns at once."""
    stored: int | None = None
    spilled: int | None = None
    fullest: ClusterWorker | None = None
    """At its fullest during the cell."""
    local: int = 0
    """The RAM of those of its processes that the kernel started. `tree_peak` leaves it out."""
    is_in_kernel: bool = False


class Stored(NamedTuple):
    """A result or a cache on a cluster."""

    identity: int
    size: int
    name: str = ""
    sort: Literal["result", "frame", "table", "rdd"] = "result"


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterFailure:
    kind: ClusterKind
    sort: Literal["worker", "driver", "executor", "overhead", "result"]
    """What died or was too small."""
    is_confirmed: bool = True
    """The engine says that it was for memory."""
    task: str = ""
    size: int | None = None
    """A worker's last size, or a result's."""
    limit: int | None = None
    threads: int = 1
    setting: str = ""
    value: str | None = None
    """The setting's present value; None if it was never set."""
    is_local: bool = False
    """Spark runs its tasks inside the driver."""
    has_ended: bool = False
