"""What the process's allocators have in use, and what they have kept of freed memory."""

import ctypes
import re
import sys
from typing import Any, NamedTuple

_GAPS = rb"in available blocks|unused pools.*?"


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("heaps", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("small", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


class Allocators(NamedTuple):
    in_use: int
    """In malloc, Python's arenas and Arrow's pool. Pages that were never written count."""
    free: int
    """In malloc and Python's arenas. Trimmed pages count."""


def read_allocators() -> Allocators | None:
    if (info := _malloc_info()) is None:
        return None
    arenas = _arena_report()
    in_pool = pool.bytes_allocated() if (pool := _arrow_pool()) else 0
    in_use = info.in_use + info.mapped + _total(b"in allocated blocks", arenas) + in_pool
    return Allocators(in_use, info.free + _total(_GAPS, arenas))


def in_malloc() -> int | None:
    """Returns the bytes in glibc's free chunks: an upper bound, since trimmed pages count."""
    info = _malloc_info()
    return None if info is None else int(info.free)


def in_arrow_pool() -> int:
    """An upper bound: all that the pool has ever had, less what is in use."""
    pool = _arrow_pool()
    return int((pool.max_memory() or 0) - pool.bytes_allocated()) if pool else 0


def in_python_arenas() -> int:
    """The gaps between live small objects. Python reuses them, but cannot give them back."""
    return _total(_GAPS, _arena_report())


def _malloc_info() -> Any:
    read = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is None:
        return None
    read.restype = _MallocInfo
    return read()


def _arrow_pool() -> Any:
    read_pool = getattr(sys.modules.get("pyarrow.lib"), "default_memory_pool", None)
    return read_pool and read_pool()


def _arena_report() -> bytes:
    # `sys._debugmallocstats` prints the same report, but only to the process's stderr.
    report = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
    if report is None or sys.platform == "win32":
        return b""
    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 14)
    libc.fmemopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text) - 1), b"w"))
    if stream:
        report(stream)
        libc.fclose(stream)
    return text.value


def _total(label: bytes, report: bytes) -> int:
    figures = re.findall(rb"(?:%s) += +([\d,]+)" % label, report)
    return sum(int(figure.replace(b",", b"")) for figure in figures)
