"""Slow readings, kept off the beat on which the guard depends."""

import threading
import time
from collections.abc import Callable

_HUNG_SECONDS = 2.0


class Background:
    """Runs one job on its own thread whenever asked, never twice at once."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.last_cost = 0.0
        self.last_end = 0.0
        self._job = job
        self._change = threading.Condition()
        self._asked = self._done = 0
        self._busy_since: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return self._done == self._asked

    def ask(self) -> None:
        with self._change:
            self._asked += 1
            self._change.notify_all()

    def wait(self, deadline: float) -> bool:
        """Whether every run that was asked for has ended. A hung job is not waited for."""
        with self._change:
            if self._busy_since is not None and self._done:
                deadline = min(deadline, self._busy_since + _HUNG_SECONDS)
            return self._change.wait_for(lambda: self.is_idle, deadline - time.monotonic())

    def _serve(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: not self.is_idle)
                asked, self._busy_since = self._asked, time.monotonic()
            self._job()
            with self._change:
                self.last_end = time.monotonic()
                self.last_cost = self.last_end - self._busy_since
                self._done, self._busy_since = asked, None
                self._change.notify_all()
