"""The thread that waits to save the variables before a death. The watchdog wakes it."""

import signal
import threading

from nbmem.faults import FaultBoundary
from nbmem.kernel.keep.pausing import other_threads_paused
from nbmem.kernel.session import Session
from nbmem.system import halting
from nbmem.watchdog import protocol

_SETTINGS = ("rescue", "rescue_seconds", "guard")
_RESCUING = FaultBoundary("saving variables before a death")


class Rescuer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread: threading.Thread | None = None
        self._summary = session.journal.with_suffix(".saved")

    def install(self) -> None:
        if halting.install():
            self._thread = threading.Thread(target=self._wait, name="nbmem rescue", daemon=True)
            # It inherits the mask, and so can take the signal from its first moment.
            earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [halting.WAKE])
            self._thread.start()
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
            self._session.settings.observe(self._on_setting, _SETTINGS)

    def remove(self) -> None:
        """The handlers stay, since one of their signals may be on its way."""
        thread, self._thread = self._thread, None
        if thread:
            self._session.settings.unobserve(self._on_setting, _SETTINGS)
            if thread.is_alive() and thread.ident:  # it is not, in a forked child
                signal.pthread_kill(thread.ident, halting.WAKE)

    def message(self) -> protocol.RescuerChanged:
        settings, thread = self._session.settings, self._thread and self._thread.native_id
        if not (thread and settings.rescue and settings.guard == "on"):
            return protocol.RescuerChanged(None)
        return protocol.RescuerChanged(
            protocol.Rescuer(thread, settings.rescue_seconds, str(self._summary))
        )

    def _on_setting(self, change: object) -> None:
        self._session.link.send(self.message())

    def _wait(self) -> None:
        while signal.sigwait([halting.WAKE]) and self._thread:
            link = self._session.link
            link.tell(protocol.RESCUING)
            with _RESCUING, other_threads_paused(self._session.settings.rescue_seconds + 5):
                from nbmem.kernel.keep.rescue import save_now

                save_now(self._session, self._summary)
            link.tell(protocol.RESCUED)
