"""Halts and resumes single threads of a process on Linux, with no compiled code.

libc's `sleep` is the handler of one signal, so a thread that gets it sleeps for as many seconds as
the signal's number: a halt always ends by itself. A second signal ends the sleep early.
"""

import contextlib
import functools
import os
import re
import signal
from typing import Any, NamedTuple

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
    return all(_has(f"/proc/{pid}/status", "SigCgt", number) for number in (HALT, WAKE))


def is_halted(pid: int, thread: int) -> bool:
    """A signal is pending until its handler starts, and blocked while that runs."""
    return any(_has(f"/proc/{pid}/task/{thread}/status", key, HALT) for key in ("SigPnd", "SigBlk"))


def send(pid: int, thread: int, number: int) -> None:
    _libc().syscall(_TGKILL[os.uname().machine], pid, thread, number)


def read_threads(pid: int) -> dict[int, ThreadState]:
    threads = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/task"):
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"/proc/{pid}/task/{name}/stat", "rb") as file,
            ):
                fields = file.read().rpartition(b")")[2].split()
                threads[int(name)] = ThreadState(int(fields[7]), fields[0] == b"S")
    return threads


def _has(path: str, key: str, number: int) -> bool:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        match = re.search(rf"{key}:\s*(\w+)", file.read())
        return bool(match and int(match[1], 16) >> (number - 1) & 1)
    return False


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)
