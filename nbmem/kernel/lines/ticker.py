"""Calls back every few milliseconds of CPU time, while lines are not being followed."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from nbmem.system.signals import is_signal_caught

_SECONDS = 0.004  # Linux may round it up to its own tick, 10 ms at the most


class Ticker:
    """A timer on CPU time, which neither cuts a sleep short nor takes the user's `signal.alarm`."""

    def __init__(self, on_tick: Callable[[FrameType | None], None]) -> None:
        self._handler = lambda number, frame: on_tick(frame)
        self._is_running = False

    def start(self) -> bool:
        """Starts ticking. Returns False where there is no such timer, or a profiler has it."""
        if self._is_running or sys.platform == "win32":
            return self._is_running
        is_free = signal.getsignal(signal.SIGPROF) == signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        if is_free and is_main and not is_signal_caught(signal.SIGPROF):
            signal.signal(signal.SIGPROF, self._handler)
            signal.siginterrupt(signal.SIGPROF, False)
        if self._is_acquired():
            signal.setitimer(signal.ITIMER_PROF, _SECONDS, _SECONDS)
            self._is_running = True
        return self._is_running

    def pause(self) -> None:
        self._is_running = False
        if self._is_acquired():
            signal.setitimer(signal.ITIMER_PROF, 0)

    def release(self) -> None:
        if self._is_acquired():
            self.pause()
            # Ignoring it first discards a tick that is still pending, which would end the process.
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)

    def _is_acquired(self) -> bool:
        return sys.platform != "win32" and signal.getsignal(signal.SIGPROF) is self._handler
