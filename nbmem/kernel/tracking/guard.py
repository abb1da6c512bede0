"""The guard inside the kernel: it turns the watchdog's alarms into exceptions."""

from __future__ import annotations

import _thread
import faulthandler
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from nbmem.kernel.faults import Boundary
from nbmem.kernel.tracking.allocator_hook import AllocatorHook
from nbmem.model.errors import BadInput
from nbmem.system.process import is_signal_caught
from nbmem.watchdog import protocol

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbmem.kernel.session import Session
    from nbmem.kernel.tracking.meter import Span
    from nbmem.model.guard import Alarm
    from nbmem.model.life import RunningCell

_HEARING = Boundary("hearing the guard's alarm")


class GuardMemoryError(MemoryError):
    """The guard has stopped a cell that was about to run out of RAM."""

    requested: int | None = None


class GuardInterrupt(KeyboardInterrupt):
    """The cell swallowed `GuardMemoryError`, and went on growing."""


class Guard:
    def __init__(self, session: Session, shell: InteractiveShell) -> None:
        self._session = session
        self._shell = shell
        self._hook = AllocatorHook(session.limits)
        self._has_signal = False
        self._reports_crashes = False
        self._serial = 0
        self._is_armed = False
        self._start_size = 0
        self._bound: int | None = None
        self._alarm: Alarm | None = None
        self._errors_raised = 0
        self._raised_at = 0.0

    def install(self) -> None:
        """Signals that another library has taken, as a JVM does, are left to it."""
        if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
            self._has_signal = not is_signal_caught(signal.SIGURG)
            self._reports_crashes = not is_signal_caught(signal.SIGSEGV)
            if self._has_signal:
                signal.signal(signal.SIGURG, self._on_signal)
        self._session.settings.observe(self._on_setting, "guard")

    def remove(self) -> None:
        self.disarm()
        self._session.settings.unobserve(self._on_setting, "guard")
        if self._has_signal and signal.getsignal(signal.SIGURG) == self._on_signal:
            signal.signal(signal.SIGURG, signal.SIG_DFL)

    def direct_dumps(self, descriptor: int | None) -> None:
        """Stack dumps are written from C, so they name the line even while the GIL is held."""
        if self._has_signal:
            faulthandler.unregister(signal.SIGURG)
            if descriptor is not None:
                faulthandler.register(signal.SIGURG, descriptor, all_threads=False, chain=True)
        if self._reports_crashes:
            faulthandler.disable()
            if descriptor is not None:
                faulthandler.enable(descriptor, all_threads=False)

    def describe(self) -> str:
        mode = self._session.settings.guard
        if not self._has_signal:
            return "The guard is not active: it needs Linux, and the signal SIGURG to itself."
        if mode == "off":
            return "The guard is off: a cell that runs out of RAM kills the kernel."
        if mode == "warn":
            return "The guard only warns: a cell that runs out of RAM still kills the kernel."
        return f"The guard is on: it stops a growing cell by signal. {self._hook.describe()}"

    def arm(self, cell: RunningCell, span: Span) -> None:
        mode = self._session.settings.guard if self._has_signal else None
        self._serial += 1
        self._alarm = self._bound = None
        self._errors_raised = 0
        self._start_size = span.memory.committed
        started = protocol.Started(self._serial, cell, span.since, self._start_size, mode)
        self._session.link.send(started)
        self._is_armed = True
        if mode == "on":
            self._hook.arm(True, None)

    def bind(self, bound: int | None) -> None:
        """Bound what the running cell adds from now on, whatever the mode; None lifts the bound."""
        if bound is not None and not self._has_signal:
            raise BadInput(f"--limit cannot be enforced here. {self.describe()}")
        self._bound = bound
        if bound is not None:
            self._start_size = self._session.memory().committed
        self._announce()

    def disarm(self) -> None:
        self._is_armed = False
        self._hook.disarm()

    def attach_to_numpy(self) -> None:
        self._hook.attach_to_numpy()

    def take_alarm(self) -> Alarm | None:
        """The gravest alarm of the cell that has just ended."""
        if self._alarm:
            self._hear(is_handled=False)  # workers are ended without a further signal
        alarm, self._alarm = self._alarm, None
        return self._hook.take_refusal(self._start_size) or alarm

    def _on_setting(self, change: object) -> None:
        if self._is_armed and self._has_signal:
            self._announce()

    def _announce(self) -> None:
        mode, bound = self._session.settings.guard, self._bound
        self._session.link.send(protocol.GuardChanged(mode, bound, self._start_size), wake=True)
        self._hook.arm(mode == "on", None if bound is None else self._start_size + bound)

    def _hear(self, is_handled: bool) -> Alarm | None:
        """Returns the latest strike that was dealt since the last error was raised."""
        strike = None
        for serial, at, alarm in self._session.link.take_alarms(is_handled):
            if serial != self._serial:
                continue
            if not alarm.strike:
                # Displaying from a signal handler could cut into a message that is being sent.
                _thread.start_new_thread(self._warn, (alarm,))
            if alarm.strike or not (self._alarm and self._alarm.strike):
                self._alarm = alarm
                strike = alarm if alarm.strike and at > self._raised_at else strike
        return strike

    def _warn(self, alarm: Alarm) -> None:
        with _HEARING:
            from nbmem.diagnosis.guard import alarm_finding
            from nbmem.kernel.interface import output

            self._session.publish("warning", alarm_finding(alarm))
            output.show_flags(self._session, [alarm_finding(alarm)], buttons=False)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if (error := self._error_for(frame)) is not None:
            raise error

    def _error_for(self, frame: FrameType | None) -> BaseException | None:
        was_armed, self._is_armed = self._is_armed, False  # against a second signal meanwhile
        try:
            with _HEARING:
                strike = self._hear(is_handled=True) if was_armed else None
                # While a cell awaits, the main thread may be in the kernel's own event loop.
                frames = _notebook_frames(frame, self._shell) if strike else []
                if strike and frames:
                    # Strikes pile up during one long call, though the cell has swallowed none.
                    self._errors_raised = min(strike.strike, self._errors_raised + 1)
                    error = _escalate(strike, self._errors_raised, frames)
                    self._raised_at = time.monotonic()
                    return error
            return None
        finally:
            self._is_armed = was_armed


def _escalate(alarm: Alarm, attempt: int, frames: list[FrameType]) -> BaseException:
    from nbmem.diagnosis.guard import stop_message

    message = stop_message(alarm)
    if attempt == 1:
        return GuardMemoryError(message)

    def raise_again(frame: FrameType, event: str, argument: object) -> Any:
        __tracebackhide__ = True
        return _interrupt(message) if event == "line" else raise_again

    # A bare `except:` swallows anything, but cannot catch what is raised on its own line.
    if attempt > 2 and sys.gettrace() is None:
        frames[0].f_trace = raise_again
        sys.settrace(lambda frame, event, argument: None)
    return GuardInterrupt(message)


def _interrupt(message: str) -> NoReturn:
    raise GuardInterrupt(message)


def _notebook_frames(frame: FrameType | None, shell: Any) -> list[FrameType]:
    stack = traceback.walk_stack(frame) if frame else ()
    return [item for item, _ in stack if item.f_globals is shell.user_global_ns]


def is_stop(error: BaseException | None) -> bool:
    """Whether this error is the guard's, or a library's wrapping of it."""
    for _ in range(20):
        if error is None:
            break
        if isinstance(error, (MemoryError, GuardInterrupt)):
            return True
        error = error.__cause__ or error.__context__
    return False


def line_in_cell(error: BaseException, shell: Any) -> int | None:
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is shell.user_global_ns:
            return line
    return None
