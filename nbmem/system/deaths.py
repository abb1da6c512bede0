"""What the OS tells a process that is not the parent about another one's end."""

import contextlib
import os
import struct
import sys
from collections.abc import Sequence

from nbmem.system.cgroups import Cgroup
from nbmem.system.files import read_figures, read_text
from nbmem.system.process import read_stat

_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


def count_oom_kills(cgroups: Sequence[Cgroup]) -> int | None:
    """In our own cgroup, or where that keeps no count, on the whole machine."""
    count = cgroups[0].oom_kills() if cgroups else None
    return read_figures("/proc/vmstat", "oom_kill").get("oom_kill") if count is None else count


def open_exit_notice(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, where Linux offers one."""
    if sys.platform != "linux":
        return None
    import ctypes

    # Not `os.pidfd_open`, which conda's Python is built without.
    descriptor: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
    return descriptor if descriptor >= 0 else None


def read_wait_status(pid: int, started: float | None, notice: int | None) -> int | None:
    """From the zombie while its parent has not reaped it; Linux 6.15 also keeps it in the pidfd."""
    stat = read_stat(pid)
    if stat and stat.started == started:
        return stat.wait_status
    if notice is not None and sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            info = fcntl.ioctl(notice, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            return int(status) if mask & _PIDFD_INFO_EXIT else None
    return None


def machine_id() -> str:
    """Equal for processes that see the same pids: same boot, same pid namespace."""
    if boot := read_text("/proc/sys/kernel/random/boot_id"):
        with contextlib.suppress(OSError):
            return f"{boot.strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    import socket

    return socket.gethostname()
