"""JAX on GPUs and TPUs. Its preallocated pool counts as reserved, and is never returned."""

import sys
from types import ModuleType
from typing import Any

from nbmem.frameworks import Release, cuda_driver
from nbmem.model.gpus import Device, PoolReading


def read_pools(jax: ModuleType) -> list[PoolReading]:
    bridge = sys.modules.get("jax._src.xla_bridge")
    # Not `backends_are_initialized`: it waits for a lock that is held while they start.
    if getattr(bridge, "_default_backend", None) is None:
        return []
    return [
        PoolReading(
            "jax",
            _device(device, stats),
            stats["bytes_in_use"],
            stats.get("pool_bytes"),
            stats.get("peak_bytes_in_use"),
            limit=stats.get("bytes_limit") if device.platform == "gpu" else None,
        )
        for device in jax.local_devices()
        if (stats := device.memory_stats()) and stats.get("num_allocs")
    ]


def cache_releases(jax: ModuleType) -> list[Release]:
    return [("JAX's compiled functions", jax.clear_caches)] if hasattr(jax, "clear_caches") else []


def _device(device: Any, stats: dict[str, int]) -> Device:
    if device.platform == "gpu":
        return cuda_driver.device(device.local_hardware_id)
    return Device(device.platform, device.id, None, device.device_kind, stats.get("bytes_limit"))
