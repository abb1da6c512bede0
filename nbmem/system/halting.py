"""Halts and resumes single threads of a process on Linux, with no compiled code.

libc's `sleep` is the handler of one signal, so a thread that gets it sleeps for as many seconds as
the signal's number: a halt always ends by itself. A second signal ends the sleep early.
"""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbmem.system.files import read_text
from nbmem.system.signals import handler_address

HALT = getattr(signal, "SIGRTMAX", 0) - 2
WAKE = HALT - 1

_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250, "riscv64": 131}


class ThreadState(NamedTuple):
    faults: int
    is_asleep: bool


def install() -> bool:
    """Returns False where it cannot be done, or something else has one of the signals."""
    if HALT < 0 or os.uname().machine not in _TGKILL:
        return False
    import ctypes

    libc, handlers = _libc(), {HALT: "sleep", WAKE: "getpid"}
    addresses = {n: ctypes.cast(libc[name], ctypes.c_void_p) for n, name in handlers.items()}
    if any(handler_address(n) not in (0, address.value) for n, address in addresses.items()):
        return False
    for number, address in addresses.items():
        libc.signal(number, address)
    return True


def is_installed(pid: int) -> bool:
    """Without its handler, either signal would end the process."""
    [caught] = _masks(f"/proc/{pid}/status", "SigCgt")
    return bool(caught >> (HALT - 1) & caught >> (WAKE - 1) & 1)


def is_halted(pid: int, thread: int) -> bool:
    """A signal is pending until its handler starts, and blocked while that runs."""
    pending, blocked = _masks(f"/proc/{pid}/task/{thread}/status", "SigPnd", "SigBlk")
    return bool((pending | blocked) >> (HALT - 1) & 1)


def send(pid: int, thread: int, number: int) -> None:
    _libc().syscall(_TGKILL[os.uname().machine], pid, thread, number)


def read_threads(pid: int) -> Iterator[tuple[int, ThreadState]]:
    """Yields the newest first, as a pool's threads are."""
    with contextlib.suppress(OSError):
        for name in reversed(os.listdir(f"/proc/{pid}/task")):
            text = read_text(f"/proc/{pid}/task/{name}/stat") or ""
            if len(fields := text.rpartition(")")[2].split(maxsplit=8)) > 7:
                yield int(name), ThreadState(int(fields[7]), fields[0] == "S")


def _masks(path: str, *keys: str) -> list[int]:
    text = read_text(path) or ""
    return [int(text.partition(f"{key}:")[2].partition("\n")[0] or "0", 16) for key in keys]


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)
