"""Calls back when a frame next runs, through `sys.settrace`."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_BINDING = ("IMPORT_", "STORE_", "POP_TOP", "SWAP", "ROT_", "EXTENDED_ARG", "CALL_INTRINSIC")


class Tripwire:
    """Calls back from chosen frames by tracing. Inactive while a debugger or profiler traces."""

    def __init__(self) -> None:
        self._frames: list[FrameType] = []

    def on_resume(self, frames: Iterable[FrameType], call: Callable[[FrameType], None]) -> None:
        """Calls when the first of these frames resumes. An error from `call` is raised there."""

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            __tracebackhide__ = True
            if event == "exception" or (event != "return" and _is_binding_a_name(frame)):
                return trace
            self.remove()
            return call(frame)

        # Not at the next line, which may already be outside a `with` or `try` block.
        self._install(list(frames), trace, by_opcode=True)

    def on_lines(self, frame: FrameType, count: int, call: Callable[[], None]) -> None:
        """Calls before each of the frame's next few lines."""

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            __tracebackhide__ = True
            nonlocal count
            if event == "line":
                count -= 1
                call()
            if count and event != "return" and self._frames:
                return trace
            return self.remove()

        # Python 3.10 copies a traced function's locals, and the copy would keep them alive.
        if sys.version_info >= (3, 11) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            self._install([frame], trace, by_opcode=False)

    def remove(self) -> None:
        frames, self._frames = self._frames, []
        if frames and sys.gettrace() in (_ignore_call, None):
            sys.settrace(None)
            for frame in frames:
                frame.f_trace, frame.f_trace_opcodes = None, False

    def _install(self, frames: list[FrameType], trace: Any, by_opcode: bool) -> None:
        self.remove()
        if frames and sys.gettrace() is None:
            self._frames = frames
            for frame in frames:
                frame.f_trace = trace
                frame.f_trace_opcodes = by_opcode
            sys.settrace(_ignore_call)


def _ignore_call(frame: FrameType, event: str, argument: object) -> None:
    return None


def _is_binding_a_name(frame: FrameType) -> bool:
    """`import x` is let bind `x`, unless an error after that could miss a `finally` block."""
    code = frame.f_code
    step = dis.opname[code.co_code[frame.f_lasti]]
    return step.startswith(_BINDING) and not getattr(code, "co_exceptiontable", b"")
