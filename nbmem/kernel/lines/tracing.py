"""Line events from `sys.settrace`, before Python 3.12.

There is one slot, so a debugger or coverage tool that has it is passed every event. Tracing slows
all code, so during a nap it is off altogether.
"""

import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbmem.kernel.lines.events import Listener
from nbmem.kernel.lines.listings import is_statement

Tracer = Callable[..., Any]

_CALLS_A_BILL = 256
_SECONDS_A_CALL = 1.5e-6  # the event, and the slower interpreter, measured on pandas


class Tracing:
    hears_rare_lines = False

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._other: Tracer | None = sys.gettrace()
        self._tracer = self._on_call
        self._calls = 0
        self._is_listening = self._is_napping = self._was_cut = False
        self._statement: weakref.ref[Tracer] | None = None

    @property
    def may_nap(self) -> bool:
        return self._other is None

    def start(self, frame: FrameType) -> None:
        for running, _ in traceback.walk_stack(frame):
            if self._listener.follows(running):
                running.f_trace = self._frame_tracer(running.f_trace if self._other else None)
        self._is_listening = True
        sys.settrace(self._tracer)

    def nap(self, frame: FrameType) -> None:
        sys.settrace(None)
        self._is_napping = True
        for running, _ in traceback.walk_stack(frame):
            if is_statement(running.f_code) and self._listener.follows(running):
                # A frame's tracer dies with it, which tells of its end without any tracing.
                running.f_trace = tracer = self._frame_tracer(None)
                self._statement = weakref.ref(tracer, lambda _: self._listener.on_statement_end())
                break

    def wake(self, frame: FrameType | None) -> None:
        self._is_napping, self._statement = False, None
        if sys.gettrace() is None:  # or else a debugger has come meanwhile
            for running, _ in traceback.walk_stack(frame) if frame else ():
                if running.f_trace is None and self._listener.follows(running):
                    running.f_trace = self._frame_tracer(None)
            sys.settrace(self._tracer)

    def stop(self) -> bool:
        current = sys.gettrace()
        self._is_listening, self._statement = False, None
        if current is self._tracer or (current is None and self._was_cut):
            sys.settrace(self._other)
        return current is self._tracer or (current is None and self._is_napping)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        __tracebackhide__ = True
        theirs = self._other and self._pass_on(self._other, frame, event, argument)
        if self._listener.follows(frame):
            return self._frame_tracer(theirs)
        self._calls += 1
        if not self._calls % _CALLS_A_BILL:
            self._listener.on_overhead(frame, _CALLS_A_BILL * _SECONDS_A_CALL)
        return theirs

    def _frame_tracer(self, theirs: Tracer | None) -> Tracer:
        # Returning None keeps a frame's tracer, and spares this one a reference to itself.
        def trace(frame: FrameType, event: str, argument: Any) -> None:
            __tracebackhide__ = True
            nonlocal theirs
            if theirs:
                theirs = self._pass_on(theirs, frame, event, argument) or theirs
            try:
                if self._is_listening and event == "line":
                    self._listener.on_line(frame)
                elif self._is_listening and event == "return":
                    self._listener.on_exit(frame, argument)
            except BaseException:  # an interrupt; Python now ends all tracing
                self._was_cut = True
                raise

        return trace

    def _pass_on(self, tracer: Tracer, frame: FrameType, event: str, argument: Any) -> Any:
        was_ours = sys.gettrace() is self._tracer
        answer = tracer(frame, event, argument)
        # coverage.py puts itself back at every call, and a debugger leaves on `continue`.
        if was_ours and self._is_listening and sys.gettrace() is not self._tracer:
            self._other = sys.gettrace()
            sys.settrace(self._tracer)
        return answer
