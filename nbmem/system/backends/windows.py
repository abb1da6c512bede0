"""Windows, where the limit is on what is committed: RAM plus the page file."""

import contextlib
import ctypes
import struct
import sys

import psutil

from nbmem.model.readings import Headroom, ProcessMemory
from nbmem.system.backends.protocol import Exit, ProcessReader, Stat
from nbmem.system.backends.through_psutil import PsutilBackend

assert sys.platform == "win32"

import _winapi  # noqa: E402

_QUERY_LIMITED_INFORMATION = 0x1000
# Of `MEMORYSTATUSEX`: its length, all RAM, the available RAM, and what can still be committed.
_MEMORY_STATUS = struct.Struct("I 4x Q Q 8x Q 24x")


class _WorkingSetReader(ProcessReader):
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None

    def read(self) -> ProcessMemory | None:
        """`vms` is what the process has committed, whether that is in RAM or not."""
        with contextlib.suppress(psutil.Error):
            self._process = self._process or psutil.Process(self._pid)
            memory = self._process.memory_info()
            peak = getattr(memory, "peak_wset", None) or getattr(memory, "peak_rss", None)
            shared, elsewhere = max(0, memory.rss - memory.vms), max(0, memory.vms - memory.rss)
            if memory.rss and self._process.is_running():
                return ProcessMemory(memory.rss, peak, shared, memory.vms, elsewhere)
        return None


class Windows(PsutilBackend):
    name = "windows"

    def __init__(self) -> None:
        self._handles: dict[int, int] = {}

    def open_process(self, pid: int) -> ProcessReader:
        return _WorkingSetReader(pid)

    def read_stat(self, pid: int) -> Stat | None:
        """Windows has no zombies, and asking for a status would list every process's threads."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            return Stat(process.ppid(), process.create_time(), is_zombie=False)
        return None

    def host_room(self) -> Headroom:
        status = ctypes.create_string_buffer(_MEMORY_STATUS.pack(_MEMORY_STATUS.size, 0, 0, 0))
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        _, total, available, uncommitted = _MEMORY_STATUS.unpack_from(status)
        in_page_file = max(0, uncommitted - available)
        available = min(available, uncommitted)
        return Headroom(total, "host", available, None, in_page_file, pages_freely=True)

    def open_exit_notice(self, pid: int) -> int | None:
        """A handle keeps the exit code, but `select` cannot wait for it."""
        with contextlib.suppress(OSError):
            self._handles[pid] = _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)
        return None

    def read_exit(self, pid: int, started: float | None, notice: int | None) -> Exit:
        code = _winapi.GetExitCodeProcess(self._handles[pid]) if pid in self._handles else None
        return Exit(code=None if code == _winapi.STILL_ACTIVE else code)
