"""Memory that is freed, but that the process's allocators have kept."""

import ctypes
import re
import sys


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("after", ctypes.c_size_t),
    )


def in_malloc() -> int | None:
    """Returns the bytes in glibc's free chunks: an upper bound, since trimmed pages count."""
    read = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is None:
        return None
    read.restype = _MallocInfo
    return int(read().free)


def in_arrow_pool() -> int:
    """An upper bound: all that the pool has ever had, less what is in use."""
    read_pool = getattr(sys.modules.get("pyarrow.lib"), "default_memory_pool", None)
    if read_pool is None:
        return 0
    return int((read_pool().max_memory() or 0) - read_pool().bytes_allocated())


def in_python_arenas() -> int | None:
    """The gaps between live small objects. Python reuses them, but cannot give them back."""
    # `sys._debugmallocstats` prints the same report, but only to the process's stderr.
    report = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
    if report is None or sys.platform == "win32":
        return None
    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 14)
    libc.fmemopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text) - 1), b"w"))
    if not stream:
        return None
    report(stream)
    libc.fclose(stream)
    gaps = re.findall(rb"(?:in available blocks|unused pools.*?) += +([\d,]+)", text.value)
    return sum(int(gap.replace(b",", b"")) for gap in gaps) if gaps else None
