"""Arrow, whose pool keeps the RAM that Parquet and CSV readers have freed."""

from types import ModuleType

from nbmem.frameworks import Release
from nbmem.model.gpus import PoolReading


def read_pools(pyarrow: ModuleType) -> list[PoolReading]:
    return []


def cache_releases(pyarrow: ModuleType) -> list[Release]:
    return [("Arrow's pool", lambda: pyarrow.default_memory_pool().release_unused())]
