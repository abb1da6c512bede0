"""TensorFlow. It does not tell the size of its pools, and has no way to release them."""

import sys
from types import ModuleType
from typing import Any

from nbmem.frameworks import Release, cuda_driver
from nbmem.model.gpus import PoolReading


def read_pools(tensorflow: ModuleType) -> list[PoolReading]:
    context = _started_context()
    if context is None:
        return []
    logical = iter(context.list_logical_devices("GPU"))
    readings = []
    for physical in context.get_visible_devices("GPU"):
        parts = context.get_logical_device_configuration(physical) or [None]
        infos = [context.get_memory_info(next(logical).name) for _ in parts]
        device = cuda_driver.device(int(physical.name.rpartition(":")[2]))
        peak = infos[0]["peak"] if len(infos) == 1 else None
        readings.append(
            PoolReading("tensorflow", device, sum(info["current"] for info in infos), None, peak)
        )
    return readings


def cache_releases(tensorflow: ModuleType) -> list[Release]:
    return []


def ram_in_pool() -> int:
    """Returns the RAM of freed tensors that TensorFlow's oneDNN pool keeps; 0 without oneDNN."""
    context = _started_context()
    if context is None:
        return 0
    try:
        pool = context.get_memory_info("CPU:0")
    except ValueError:  # older versions keep no figures for the CPU
        return 0
    return int(pool["peak"] - pool["current"])


def _started_context() -> Any:
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager and eager.context_safe()
    # Asking any earlier starts the runtime, after which `set_visible_devices` raises.
    return context if context is not None and context._initialized else None
