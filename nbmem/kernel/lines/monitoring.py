"""Line events from `sys.monitoring`, on Python 3.12 and later. Other tools have their own."""

import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from nbmem.kernel.lines.events import Listener

_monitoring: Any = getattr(sys, "monitoring", None)
_TOOL_IDS = (4, 3, 2)  # the rest are set aside for debuggers, coverage and optimizers

IS_AVAILABLE = _monitoring is not None


class Monitoring:
    hears_rare_lines = True

    def __init__(self, listener: Listener) -> None:
        free = [tool for tool in _TOOL_IDS if _monitoring.get_tool(tool) is None]
        if not free:
            raise RuntimeError("other tools have every slot of sys.monitoring")
        events = _monitoring.events
        self._tool = free[0]
        self._listener = listener
        self._thread = threading.get_ident()
        self._local_events = events.LINE | events.PY_RETURN | events.PY_YIELD
        self._global_events = events.PY_START | events.PY_RESUME | events.PY_UNWIND
        self._callbacks = {
            events.PY_START: self._on_start,
            events.PY_RESUME: self._on_start,
            events.LINE: self._on_line,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
            events.PY_UNWIND: self._on_unwind,
        }
        self._followed: dict[int, CodeType] = {}
        self._muted: dict[int, CodeType] = {}
        self._is_napping = False

    def start(self, frame: FrameType) -> None:
        _monitoring.use_tool_id(self._tool, "nbmem")
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(self._tool, event, callback)
        _monitoring.set_events(self._tool, self._global_events)
        _monitoring.restart_events()  # an earlier run has disabled the start of every function
        for running, _ in traceback.walk_stack(frame):
            self._follow(running)

    def nap(self, frame: FrameType) -> bool:
        self._is_napping = True
        return True

    def wake(self, frame: FrameType | None) -> None:
        self._is_napping = False
        while self._muted:
            # Unlike `restart_events`, this leaves every library's code as it is.
            _, code = self._muted.popitem()
            _monitoring.set_local_events(self._tool, code, 0)
            _monitoring.set_local_events(self._tool, code, self._local_events)

    def stop(self) -> bool:
        _monitoring.set_events(self._tool, 0)
        for code in list(self._followed.values()):
            _monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            _monitoring.register_callback(self._tool, event, None)
        _monitoring.free_tool_id(self._tool)
        return True

    def _follow(self, frame: FrameType) -> None:
        if self._listener.follows(frame):
            self._followed[id(frame.f_code)] = frame.f_code
            _monitoring.set_local_events(self._tool, frame.f_code, self._local_events)

    def _on_start(self, code: CodeType, offset: int) -> object:
        self._follow(sys._getframe(1))
        return _monitoring.DISABLE

    def _on_line(self, code: CodeType, line: int) -> object:
        __tracebackhide__ = True
        if threading.get_ident() == self._thread and self._listener.on_line(sys._getframe(1)):
            if self._muted and not self._is_napping:  # by another thread
                self.wake(None)
            return None
        return self._mute(code)

    def _on_return(self, code: CodeType, offset: int, value: object) -> object:
        __tracebackhide__ = True
        is_own = threading.get_ident() == self._thread
        return (
            None if is_own and self._listener.on_exit(sys._getframe(1), value) else self._mute(code)
        )

    def _on_unwind(self, code: CodeType, offset: int, error: BaseException) -> None:
        if id(code) in self._followed and threading.get_ident() == self._thread:
            self._listener.on_exit(sys._getframe(1), None)

    def _mute(self, code: CodeType) -> object:
        self._muted[id(code)] = code
        return _monitoring.DISABLE
