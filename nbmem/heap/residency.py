"""How much of a buffer takes RAM: the pages that were written, and those of a mapped file."""

import bisect
import ctypes
import mmap
import re
import sys
from typing import NamedTuple

from nbmem.model.sizes import MIB

_PAGE = mmap.PAGESIZE
_WORTH_ASKING = 4 * MIB
_PAGES_AT_ONCE = 1 << 18
_MOST_PAGES = 1 << 26
_WINDOW_PAGES = 256
_MOST_WINDOWS = 64

# Shared memory has a path too, but no file to drop its pages to.
_FILE_MAPPING = rb"(?m)^(\w+)-(\w+) \S+ \S+ \S+ \d+ +/(?!dev/|memfd:|SYSV|anon_hugepage)"
# By the top byte of a `pagemap` entry: 0x80 is present, and 0x20 a file's page.
_COPIED, _OF_FILE = 0x80, 0xA0
_PAGE_STATES = bytes(flags & 0xA0 for flags in range(256))


class Pages(NamedTuple):
    own: int
    mapped: int = 0
    """Resident, but the OS can drop them."""
    is_file: bool = False


class Residency:
    def __init__(self) -> None:
        self._files: list[tuple[int, int]] | None = None

    def pages(self, address: int, size: int) -> Pages:
        if sys.platform != "linux" or size < _PAGE or address < 0:
            return Pages(size)
        if self._files is None:
            self._files = _read_file_mappings()
        position = bisect.bisect(self._files, address, key=lambda mapping: mapping[0])
        if position and address < self._files[position - 1][1]:
            return _file_pages(address, size)
        return Pages(size if size < _WORTH_ASKING else min(size, _touched_bytes(address, size)))


def _read_file_mappings() -> list[tuple[int, int]]:
    """The start and end of each, in order."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            found = re.findall(_FILE_MAPPING, maps.read())
    except OSError:
        return []
    return [(int(start, 16), int(end, 16)) for start, end in found]


def _file_pages(address: int, size: int) -> Pages:
    """Written pages of a private mapping, such as trained safetensors weights, are its own."""
    first, count = address // _PAGE, size // _PAGE
    step, flags = max(_WINDOW_PAGES, count // _MOST_WINDOWS), b""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for offset in range(0, count, step):
                pagemap.seek((first + offset) * 8)
                flags += pagemap.read(min(_WINDOW_PAGES, count - offset) * 8)[7::8]
    except OSError:
        return Pages(0, 0, is_file=True)
    states = flags.translate(_PAGE_STATES)
    own, mapped = (size * states.count(s) // max(1, len(flags)) for s in (_COPIED, _OF_FILE))
    return Pages(own, mapped, is_file=True)


def _touched_bytes(address: int, size: int) -> int:
    mincore = ctypes.CDLL(None).mincore
    first, end = address // _PAGE, -(-(address + size) // _PAGE)
    touched = 0
    for page in range(first, min(end, first + _MOST_PAGES), _PAGES_AT_ONCE):
        count = min(_PAGES_AT_ONCE, end - page)
        flags = ctypes.create_string_buffer(count)
        if mincore(ctypes.c_void_p(page * _PAGE), ctypes.c_size_t(count * _PAGE), flags):
            return size
        touched += count - flags.raw.count(0)
    return touched * _PAGE
