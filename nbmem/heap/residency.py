"""How much of a buffer takes RAM: the pages that were written, and none that a file still backs."""

import bisect
import ctypes
import mmap
import re
import sys

from nbmem.model.sizes import MIB

_PAGE = mmap.PAGESIZE
_WORTH_ASKING = 4 * MIB
_PAGES_AT_ONCE = 1 << 18
_MOST_PAGES = 1 << 26
_WINDOW_PAGES = 256
_MOST_WINDOWS = 64

# Shared memory has a path too, but no file to drop its pages to.
_FILE_MAPPING = rb"(?m)^(\w+)-(\w+) (\S+) \S+ \S+ \d+ +/(?!dev/|memfd:|SYSV|anon_hugepage)"
# By the top byte of a `pagemap` entry: present (0x80), and not a file's page (0x20).
_IS_COPIED = bytes(flags & 0xA0 == 0x80 for flags in range(256))


class Residency:
    def __init__(self) -> None:
        self._files: list[tuple[int, int, bool]] | None = None

    def resident_bytes(self, address: int, size: int) -> int:
        if sys.platform != "linux" or size < _PAGE or address < 0:
            return size
        if self._files is None:
            self._files = _read_file_mappings()
        position = bisect.bisect(self._files, address, key=lambda mapping: mapping[0])
        _, end, is_copy_on_write = self._files[position - 1] if position else (0, 0, False)
        if address < end:
            return _copied_bytes(address, size) if is_copy_on_write else 0
        return size if size < _WORTH_ASKING else min(size, _touched_bytes(address, size))


def _read_file_mappings() -> list[tuple[int, int, bool]]:
    """The start and end of each, in order, and whether writing to it makes a private copy."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            found = re.findall(_FILE_MAPPING, maps.read())
    except OSError:
        return []
    return [(int(start, 16), int(end, 16), mode == b"rw-p") for start, end, mode in found]


def _copied_bytes(address: int, size: int) -> int:
    """Returns the written pages of a private file mapping, such as trained safetensors weights."""
    first, count = address // _PAGE, size // _PAGE
    step, flags = max(_WINDOW_PAGES, count // _MOST_WINDOWS), b""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for offset in range(0, count, step):
                pagemap.seek((first + offset) * 8)
                flags += pagemap.read(min(_WINDOW_PAGES, count - offset) * 8)[7::8]
    except OSError:
        return 0
    return size * flags.translate(_IS_COPIED).count(1) // max(1, len(flags))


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
