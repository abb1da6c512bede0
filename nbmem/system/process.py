"""One process: its memory, and whether it still lives."""

import os
import re
from typing import NamedTuple

from nbmem.model.readings import ProcessMemory
from nbmem.system.descriptors import OwnedDescriptor
from nbmem.system.files import read_text

HAS_PROC = os.path.exists("/proc/self/status")

_STATUS = re.compile(
    rb"VmSize:\s*(\d+).*?VmHWM:\s*(\d+).*?VmRSS:\s*(\d+).*?RssFile:\s*(\d+).*?VmSwap:\s*(\d+)",
    re.DOTALL,
)


class ProcessReader:
    """Keeps its files open: a reading then costs one system call, and survives a reused pid."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status = _open(f"/proc/{pid}/status", os.O_RDONLY)
        self._clear_refs: OwnedDescriptor | None = None
        self._can_restart_peak = True

    def read(self) -> ProcessMemory | None:
        """None once the process is dying."""
        if self._status and not self._status.is_intact():
            self._status = _open(f"/proc/{self.pid}/status", os.O_RDONLY)
        if self._status:
            try:
                text = os.pread(self._status.number, 1 << 14, 0)
            except OSError:
                return self._read_portably() if self.pid == os.getpid() else None
            if match := _STATUS.search(text, text.find(b"VmSize")):
                virtual, peak, resident, files, swapped = map(int, match.groups())
                return ProcessMemory(
                    resident << 10, peak << 10, files << 10, virtual << 10, swapped << 10
                )
        return self._read_portably()

    def _read_portably(self) -> ProcessMemory | None:
        """For macOS, Windows and sandboxes whose `status` lacks these lines."""
        import psutil

        try:
            memory = psutil.Process(self.pid).memory_info()
        except psutil.Error:
            return None
        peak = getattr(memory, "peak_wset", None)
        return ProcessMemory(memory.rss, peak, 0, memory.vms) if memory.rss else None

    def restart_peak(self) -> bool:
        """Restart Linux's `VmHWM`, and with it `ru_maxrss`. False where that cannot be done."""
        if self._can_restart_peak:
            try:
                if not (self._clear_refs and self._clear_refs.is_intact()):
                    path = f"/proc/{self.pid}/clear_refs"
                    self._clear_refs = OwnedDescriptor(os.open(path, os.O_WRONLY))
                os.write(self._clear_refs.number, b"5")
            except OSError:
                self._can_restart_peak = False
        return self._can_restart_peak

    def close(self) -> None:
        for descriptor in (self._status, self._clear_refs):
            if descriptor is not None:
                descriptor.close()
        self._status = self._clear_refs = None
        self._can_restart_peak = False


class Stat(NamedTuple):
    parent: int
    started: float
    """In the OS's own unit: with the pid, it tells a process from a later one of that number."""
    is_zombie: bool
    wait_status: int | None


def read_stat(pid: int) -> Stat | None:
    if HAS_PROC:
        fields = (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")[2].split()
        if len(fields) < 20:
            return None
        status = int(fields[49]) if len(fields) > 49 else None
        return Stat(int(fields[1]), int(fields[19]), fields[0] in "ZX", status)
    import psutil

    try:
        process = psutil.Process(pid)
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return Stat(process.ppid(), process.create_time(), is_zombie, None)
    except psutil.Error:
        return None


def is_running(pid: int, started: float | None) -> bool:
    stat = read_stat(pid)
    return stat is not None and not stat.is_zombie and started in (None, stat.started)


def _open(path: str, flags: int) -> OwnedDescriptor | None:
    try:
        return OwnedDescriptor(os.open(path, flags))
    except OSError:
        return None
