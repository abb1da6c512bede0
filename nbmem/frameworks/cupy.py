"""CuPy's default pool. It answers for the current device, and would start CUDA to find that."""

from types import ModuleType

from nbmem.frameworks import Release, cuda_driver
from nbmem.model.gpus import PoolReading

_ever_used: set[int] = set()


def read_pools(cupy: ModuleType) -> list[PoolReading]:
    pool, readings = cupy.get_default_memory_pool(), []
    for ordinal in cuda_driver.devices_in_use():
        with cuda_driver.on_device(ordinal):
            used, total = pool.used_bytes(), pool.total_bytes()
        if total or ordinal in _ever_used:
            _ever_used.add(ordinal)
            readings.append(PoolReading("cupy", cuda_driver.device(ordinal), used, total))
    return readings


def cache_releases(cupy: ModuleType) -> list[Release]:
    def release() -> None:
        for ordinal in cuda_driver.devices_in_use():
            with cuda_driver.on_device(ordinal):
                cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    return [("CuPy's pool", release)] if cuda_driver.devices_in_use() else []
