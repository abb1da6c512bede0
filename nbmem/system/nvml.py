"""The one gateway to NVML. It creates no CUDA context, and any figure may be unknown."""

import functools
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from nbmem.model.gpus import DriverReading, GpuProcess, is_unified_name
from nbmem.model.sizes import MIB
from nbmem.system.backends import backend
from nbmem.system.files import read_text

T = TypeVar("T")

_LESS_THAN_A_CONTEXT = 64 * MIB


@functools.cache
def library() -> Any:
    """The initialised `pynvml` module, or None where NVML will not load."""
    import ctypes

    try:
        if os.name == "posix":
            ctypes.CDLL("libnvidia-ml.so.1")  # spares machines without it the import's 4 MiB
        import pynvml
    except (OSError, ImportError):
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def ask(function: str, *arguments: Any, **options: Any) -> Any:
    """Call NVML; None if this driver, device or binding cannot answer."""
    nvml = library()
    try:
        answer = getattr(nvml, function)(*arguments, **options)
    except (nvml.NVMLError, AttributeError, TypeError):
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def read_cards(pid: int, workers: Collection[int] = ()) -> tuple[DriverReading, ...] | None:
    """Every card, with the share of `pid` and its workers. None where NVML will not load.

    This blocks for as long as the driver hangs: call it from a thread, or through `within`.
    """
    if library() is None:
        return None
    count = ask("nvmlDeviceGetCount") or 0
    return tuple(_read_card(index, pid, workers) for index in range(count))


def within(seconds: float, reading: Callable[[], T]) -> T | None:
    """The reading, or None if it has not come in time."""
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(reading()), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


def _read_card(index: int, pid: int, workers: Collection[int]) -> DriverReading:
    handle = ask("nvmlDeviceGetHandleByIndex", index)
    if handle is None:
        return DriverReading(index)
    name = ask("nvmlDeviceGetName", handle)
    # Version 1 counts the driver's own reservation as used.
    version_2 = getattr(library(), "nvmlMemory_v2", None)
    memory = ask("nvmlDeviceGetMemoryInfo", handle, version=version_2) or ask(
        "nvmlDeviceGetMemoryInfo", handle
    )
    processes = _read_processes(handle)
    used = memory.used if memory else None
    return DriverReading(
        index=index,
        uuid=ask("nvmlDeviceGetUUID", handle),
        name=name,
        capacity=memory.total if memory else None,
        used=used,
        free=memory.free if memory else None,
        process=_share([pid], processes, used),
        workers=_share(workers, processes, used) if workers else 0,
        processes=processes,
        unified=is_unified_name(name),
    )


def _read_processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    computing = ask("nvmlDeviceGetComputeRunningProcesses", handle)
    if computing is None:
        return None
    drawing = ask("nvmlDeviceGetGraphicsRunningProcesses", handle) or []
    sizes = {entry.pid: entry.usedGpuMemory for entry in [*drawing, *computing]}
    return tuple(
        GpuProcess(pid, size, (read_text(f"/proc/{pid}/comm") or "").strip() or None)
        for pid, size in sizes.items()
    )


def _share(
    pids: Collection[int], processes: tuple[GpuProcess, ...] | None, used: int | None
) -> int | None:
    if processes is None:
        return None
    if sizes := [process.used for process in processes if process.pid in pids]:
        return None if None in sizes else sum(filter(None, sizes))
    # Absence means zero only if the list is whole and uses our pids; in containers it may not.
    is_local = all(backend.read_stat(process.pid) for process in processes)
    listed = sum(process.used or 0 for process in processes)
    is_whole = used is not None and used - listed < _LESS_THAN_A_CONTEXT
    return 0 if is_local and is_whole else None
