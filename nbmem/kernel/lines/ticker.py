"""Calls back every few milliseconds of CPU time, while lines are not being followed."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from nbmem.system.process import is_signal_caught

_SECONDS = 0.001  # Linux rounds it up to its own tick, 1 to 10 ms


class Ticker:
    """It counts CPU time, so it neither cuts a sleep short nor takes the user's `signal.alarm`."""

    def __init__(self, on_tick: Callable[[FrameType | None], None]) -> None:
        self._handler = lambda number, frame: on_tick(frame)
        self._is_installed = False

    def start(self) -> bool:
        """False where there is no such timer, or a profiler has it."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return False
        if signal.getsignal(signal.SIGPROF) is not self._handler:
            if signal.getsignal(signal.SIGPROF) != signal.SIG_DFL or is_signal_caught(
                signal.SIGPROF
            ):
                return False
            signal.signal(signal.SIGPROF, self._handler)
            signal.siginterrupt(signal.SIGPROF, False)
            self._is_installed = True
        signal.setitimer(signal.ITIMER_PROF, _SECONDS, _SECONDS)
        return True

    def pause(self) -> None:
        if self._is_installed and signal.getsignal(signal.SIGPROF) is self._handler:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def close(self) -> None:
        self.pause()
        if self._is_installed and signal.getsignal(signal.SIGPROF) is self._handler:
            # Ignoring it first discards a tick that is still pending, which would end the process.
            signal.signal(signal.SIGPROF, signal.SIG_IGN)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
