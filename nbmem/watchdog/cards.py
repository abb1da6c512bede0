"""The GPUs, read on a thread of their own, since a driver can hang."""

import time
from collections.abc import Callable, Collection

from nbmem.model.gpus import CardReading
from nbmem.system import gputil, nvml
from nbmem.watchdog.background import Background

_BUSY_SECONDS = 0.1  # NVML's figures change no faster
_IDLE_SECONDS = 2.0
_STALE_SECONDS = 5.0
_SLOW_SECONDS = 0.05


class Cards:
    def __init__(self, pid: int, workers: Callable[[], Collection[int]]) -> None:
        self._pid = pid
        self._workers = workers
        self._latest: tuple[CardReading, ...] = ()
        self._exist = True
        self._asked_at = time.monotonic()
        self._reader = Background(self._read)
        self._reader.ask()

    def latest(self) -> tuple[CardReading, ...]:
        """Without figures while the driver does not answer."""
        if self._reader.is_idle or time.monotonic() < self._asked_at + _STALE_SECONDS:
            return self._latest
        return tuple(card.without_figures() for card in self._latest)

    def poll(self, now: float, is_busy: bool) -> None:
        # A slow driver, or nvidia-smi behind GPUtil, is asked less often.
        pause = max(_BUSY_SECONDS if is_busy else _IDLE_SECONDS, self._reader.last_cost * 20)
        if self._exist and self._reader.is_idle and now >= self._reader.last_end + min(pause, 10):
            self._ask()

    def refresh(self, deadline: float) -> None:
        if self._exist:
            was_idle = self._reader.is_idle
            self._ask()
            is_quick = was_idle or time.monotonic() < self._asked_at + _SLOW_SECONDS
            if is_quick or deadline > time.monotonic() + 1:
                self._reader.wait(deadline)

    def _ask(self) -> None:
        if self._reader.is_idle:
            self._asked_at = time.monotonic()
        self._reader.ask()

    def _read(self) -> None:
        cards = nvml.read_cards(self._pid, self._workers())
        if cards is None:
            self._exist = gputil.is_usable()
            cards = gputil.read_cards() if self._exist else ()
        self._latest = cards
