"""Runs slow readings on a thread, so that they do not delay the guard."""

import threading
import time
from collections.abc import Callable


class Background:
    """Runs one job on its own thread whenever asked, never twice at once."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.last_cost = 0.0
        self.last_end = 0.0
        self._job = job
        self._change = threading.Condition()
        self._asked = self._done = 0
        self._busy_since = 0.0
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return self._done == self._asked

    @property
    def busy_seconds(self) -> float:
        return 0.0 if self.is_idle else time.monotonic() - self._busy_since

    def ask(self) -> None:
        with self._change:
            if self.is_idle:
                self._busy_since = time.monotonic()
            self._asked += 1
            self._change.notify_all()

    def wait(self, patience: float) -> None:
        """Waits until the job is done or has run that long, so a hung job costs one wait only."""
        with self._change:
            self._change.wait_for(lambda: self.is_idle, patience - self.busy_seconds)

    def _serve(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: not self.is_idle)
                asked, self._busy_since = self._asked, time.monotonic()
            self._job()
            with self._change:
                self.last_end = time.monotonic()
                self.last_cost = self.last_end - self._busy_since
                self._done = asked
                self._change.notify_all()
