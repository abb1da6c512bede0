"""Pauses the other Python threads at their next call, where they do not hold the GIL."""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_OWN_THREADS = ("ipykernel", "IPython")
_LONGEST_SECONDS = 600

_callbacks: list[object] = []
"""A thread may still be inside one after the pause."""


@contextlib.contextmanager
def other_threads_paused() -> Iterator[None]:
    """Threads that run a profiler of their own lose it."""
    resumed, deadline = threading.Event(), time.monotonic() + _LONGEST_SECONDS
    exempt = {
        thread.ident
        for thread in threading.enumerate()
        if type(thread).__module__.startswith(_OWN_THREADS) or thread.name.startswith("nbmem")
    }

    def pause(*event: object) -> int:
        if threading.get_ident() not in exempt:
            resumed.wait(deadline - time.monotonic())
        sys.setprofile(None)
        return 0

    _set_profile_everywhere(pause)
    try:
        yield
    finally:
        resumed.set()


def _set_profile_everywhere(function: Any) -> None:
    if hasattr(sys, "_setprofileallthreads"):
        sys._setprofileallthreads(function)
        return
    # Before Python 3.12, only the C interface reaches other threads.
    api, pointer = ctypes.PyDLL(None), ctypes.c_void_p
    api.PyInterpreterState_Main.restype = api.PyInterpreterState_ThreadHead.restype = pointer
    api.PyThreadState_Next.restype = pointer
    callback = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int, pointer)(function)
    _callbacks.append(callback)
    # No other thread may run, and end, while the list of them is followed.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)
    try:
        state = api.PyInterpreterState_ThreadHead(pointer(api.PyInterpreterState_Main()))
        while state:
            api._PyEval_SetProfile(pointer(state), callback, None)
            state = api.PyThreadState_Next(pointer(state))
    finally:
        sys.setswitchinterval(interval)
