"""RMM, under cuDF and cuML. It counts only once the user has enabled its statistics.

Without them, the driver's figure for the process stands for it. Enabling them here would replace
the user's memory resource.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbmem.frameworks import Release, cuda_driver
from nbmem.model.gpus import PoolReading


def read_pools(rmm: ModuleType) -> list[PoolReading]:
    readings = []
    for ordinal in cuda_driver.devices_in_use():
        stack = list(_with_upstreams(rmm.mr.get_per_device_resource(ordinal)))
        counts = next((r.allocation_counts for r in stack if hasattr(r, "allocation_counts")), None)
        pooled = next((r.pool_size() for r in stack if hasattr(r, "pool_size")), None)
        if counts is not None:
            figures = counts if isinstance(counts, dict) else vars(counts)  # a dict before 24.08
            live, peak = figures["current_bytes"], figures["peak_bytes"]
            device = cuda_driver.device(ordinal)
            readings.append(PoolReading("rmm", device, live, max(live, pooled or 0), peak))
    return readings


def cache_releases(rmm: ModuleType) -> list[Release]:
    return []


def _with_upstreams(resource: Any) -> Iterator[Any]:
    while resource is not None:
        yield resource
        resource = resource.get_upstream() if hasattr(resource, "get_upstream") else None
