"""macOS, by the physical footprint: the resident size leaves out compressed and GPU memory."""

import ctypes
import functools
import shutil
import struct
from collections.abc import Callable

import psutil

from nbmem.model.readings import Headroom, ProcessMemory
from nbmem.system.backends.protocol import ProcessReader
from nbmem.system.backends.through_psutil import PsutilBackend, PsutilReader

# Of `rusage_info_v4`: `ri_phys_footprint` and `ri_lifetime_max_phys_footprint`.
_USAGE_V4 = struct.Struct("16x 56x Q 160x Q 48x")


def _read_usage(pid: int) -> bytes | None:
    usage = ctypes.create_string_buffer(_USAGE_V4.size)
    return usage.raw if _libc().proc_pid_rusage(pid, 4, usage) == 0 else None


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class _FootprintReader(PsutilReader):
    def __init__(self, pid: int, read_usage: Callable[[int], bytes | None]) -> None:
        super().__init__(pid)
        self._read_usage = read_usage

    def read(self) -> ProcessMemory | None:
        memory, usage = super().read(), self._read_usage(self._pid)
        if memory is None or usage is None:
            return memory
        footprint, peak = _USAGE_V4.unpack(usage)
        return ProcessMemory(footprint, max(footprint, peak), virtual=memory.virtual)


class MacOS(PsutilBackend):
    name = "macos"

    def __init__(self, read_usage: Callable[[int], bytes | None] = _read_usage) -> None:
        self._read_usage = read_usage

    def open_process(self, pid: int) -> ProcessReader:
        return _FootprintReader(pid, self._read_usage)

    def host_room(self) -> Headroom:
        """Swap files are made as needed. With as much swapped as RAM has, a Mac is unusable."""
        ram, swap = psutil.virtual_memory(), psutil.swap_memory()
        swap_free = min(ram.total - swap.used, swap.free + shutil.disk_usage("/").free // 2)
        return Headroom(
            ram.total, "host", ram.available, None, max(0, swap_free), pages_freely=True
        )
