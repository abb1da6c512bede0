"""How much of a buffer is in RAM: none of a mapped file, and only the pages written of the rest."""

import bisect
import ctypes
import mmap
import re
import sys

from nbmem.model.sizes import MIB

_WORTH_ASKING = 4 * MIB
_PAGES_AT_ONCE = 1 << 18
_MOST_PAGES = 1 << 26

# Shared memory has a path too, but no file to drop its pages to.
_FILE_MAPPING = rb"(?m)^(\w+)-(\w+) \S+ \S+ \S+ \d+ +/(?!dev/|memfd:|SYSV|anon_hugepage)"


class Residency:
    def __init__(self) -> None:
        self._file_edges: list[int] | None = None

    def resident_bytes(self, address: int, size: int) -> int:
        if sys.platform != "linux" or size < mmap.PAGESIZE or address < 0:
            return size
        if self._file_edges is None:
            self._file_edges = _read_file_edges()
        if bisect.bisect(self._file_edges, address) % 2:
            return 0
        return size if size < _WORTH_ASKING else min(size, _touched_bytes(address, size))


def _read_file_edges() -> list[int]:
    """The start and end of each mapped file, in order."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            ranges = re.findall(_FILE_MAPPING, maps.read())
    except OSError:
        return []
    return [int(edge, 16) for edges in ranges for edge in edges]


def _touched_bytes(address: int, size: int) -> int:
    mincore = ctypes.CDLL(None).mincore
    first, end = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
    touched = 0
    for page in range(first, min(end, first + _MOST_PAGES), _PAGES_AT_ONCE):
        count = min(_PAGES_AT_ONCE, end - page)
        flags = ctypes.create_string_buffer(count)
        start, length = page * mmap.PAGESIZE, count * mmap.PAGESIZE
        if mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), flags):
            return size
        touched += count - flags.raw.count(0)
    return touched * mmap.PAGESIZE
