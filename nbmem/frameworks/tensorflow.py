"""TensorFlow on GPUs. It does not tell the size of its pool, and has no way to release it."""

import sys
from types import ModuleType

from nbmem.frameworks import Release, cuda_driver
from nbmem.model.gpus import PoolReading


def read_pools(tensorflow: ModuleType) -> list[PoolReading]:
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager and eager.context_safe()
    # Asking any earlier starts the runtime, after which `set_visible_devices` raises.
    if context is None or not context._initialized:
        return []
    logical = iter(context.list_logical_devices("GPU"))
    readings = []
    for physical in context.get_visible_devices("GPU"):
        parts = context.get_logical_device_configuration(physical) or [None]
        infos = [context.get_memory_info(next(logical).name) for _ in parts]
        device = cuda_driver.device(int(physical.name.rpartition(":")[2]))
        peak = infos[0]["peak"] if len(infos) == 1 else None
        readings.append(
            PoolReading("TensorFlow", device, sum(info["current"] for info in infos), None, peak)
        )
    return readings


def cache_releases(tensorflow: ModuleType) -> list[Release]:
    return []
