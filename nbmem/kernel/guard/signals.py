"""The guard's signal, and faulthandler's stack dumps. Both yield to whoever else wants them."""

import faulthandler
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType

from nbmem.system.backends import backend
from nbmem.system.signals import handler_address, is_signal_caught


class _DumpFile:
    """The file given to faulthandler. Its release shows that the user has given another."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor


class Signals:
    def __init__(self, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handler = handler
        self._python_address = -1
        """Of the C handlers that lead to ours: Python's, and faulthandler's in front of it."""
        self._dumping_address = -1
        self._dumps: int | None = None
        self._crash_file: Callable[[], object] = lambda: None
        self._crash_address = 0

    def claim(self) -> bool:
        """Whether the guard has its signal. One that has been reset is taken again."""
        if not backend.has_guard:
            return False
        if handler_address(signal.SIGURG) == self._dumping_address:
            return True  # `signal.signal` would have displaced faulthandler
        is_main = threading.current_thread() is threading.main_thread()
        if not is_signal_caught(signal.SIGURG) and is_main:
            faulthandler.unregister(signal.SIGURG)
            signal.signal(signal.SIGURG, self._handler)
            self._python_address = handler_address(signal.SIGURG)
            self._dump_on_signal()
        return self._has_signal()

    def release(self) -> None:
        self.direct_dumps(None)
        if backend.has_guard and self._has_signal():
            signal.signal(signal.SIGURG, signal.SIG_DFL)

    def direct_dumps(self, descriptor: int | None) -> None:
        """Makes the signal dump the stack from C, which works while the GIL is held."""
        if not backend.has_guard:
            return
        self._dumps = descriptor
        if self._has_signal():
            faulthandler.unregister(signal.SIGURG)
            self._dump_on_signal()
        if self._crash_file() and handler_address(signal.SIGSEGV) == self._crash_address:
            faulthandler.disable()
        if descriptor is not None and not is_signal_caught(signal.SIGSEGV):
            faulthandler.enable(file := _DumpFile(descriptor), all_threads=False)
            self._crash_file = weakref.ref(file)
            self._crash_address = handler_address(signal.SIGSEGV)

    def _has_signal(self) -> bool:
        is_ours = handler_address(signal.SIGURG) in (self._python_address, self._dumping_address)
        return is_ours and signal.getsignal(signal.SIGURG) == self._handler

    def _dump_on_signal(self) -> None:
        if self._dumps is not None:
            faulthandler.register(signal.SIGURG, self._dumps, all_threads=False, chain=True)
            self._dumping_address = handler_address(signal.SIGURG)
