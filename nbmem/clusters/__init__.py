"""Dask and Spark, each in one file behind `Engine`. Neither library is ever imported."""

import importlib
from collections.abc import Sequence
from typing import Literal, Protocol

from nbmem.model.clusters import Cluster, ClusterFailure, ClusterKind, Stored

Effort = Literal["poll", "exact", "detail"]
"""A poll may be a heartbeat behind. Only `detail` may cost more as the cluster holds more."""


class Engine(Protocol):
    """What takes an answer from the cluster may block, and runs on the engine's own thread."""

    def known(self) -> list[Cluster]:
        """Returns the clusters that the user has made, without figures. It never blocks."""

    def local_pids(self) -> set[int]:
        """Returns its processes that the kernel started. It never blocks."""

    def key_of(self, handle: object) -> object | None:
        """Returns what `sizes` needs, if this object of the user's stands for remote data."""

    def read(self, effort: Effort) -> list[Cluster]: ...

    def sizes(self, keys: Sequence[object]) -> list[Stored | None]: ...

    def caches(self) -> list[Stored]:
        """Returns what stays on the cluster when nothing refers to it."""

    def release(self, caches: Sequence[Stored]) -> None: ...

    def failure(self, error: BaseException, may_block: bool) -> ClusterFailure | None: ...


def load(kind: ClusterKind) -> Engine:
    engine: Engine = importlib.import_module(f"{__name__}.{kind}").ENGINE()
    return engine
