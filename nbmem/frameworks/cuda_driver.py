"""Queries a CUDA driver that a framework has already started. It never starts one."""

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Iterator

from nbmem.model.gpus import Device

_library: ctypes.CDLL | None = None


def devices_in_use() -> list[int]:
    """The ordinals on which this process has a context."""
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if not _call("cuDeviceGetCount", ctypes.byref(count)):
        return []
    state = ctypes.byref(flags), ctypes.byref(is_active)
    return [
        ordinal
        for ordinal in range(count.value)
        if _call("cuDevicePrimaryCtxGetState", ordinal, *state) and is_active.value
    ]


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make a device in use current. `cudaSetDevice`, to switch back, would create a context."""
    context = ctypes.c_void_p()
    if not _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal):
        raise RuntimeError(f"CUDA device {ordinal} does not answer")
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", ordinal)


@functools.cache
def device(ordinal: int) -> Device:
    raw = ctypes.create_string_buffer(16)
    found = str(uuid.UUID(bytes=raw.raw)) if _call("cuDeviceGetUuid", raw, ordinal) else None
    return Device("cuda", ordinal, found, index_hint=index_hint(ordinal))


def index_hint(ordinal: int) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    entry = visible[ordinal].strip() if ordinal < len(visible) else ""
    return int(entry) if entry.isdecimal() else ordinal


def _call(function: str, *arguments: object) -> bool:
    global _library
    try:
        if _library is None and os.name == "posix":
            _library = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        elif _library is None:
            _library = ctypes.CDLL("nvcuda.dll")
        return bool(getattr(_library, function)(*arguments) == 0)
    except (OSError, AttributeError):
        return False
