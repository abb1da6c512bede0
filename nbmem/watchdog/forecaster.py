"""Follows RAM and each GPU through one cell, and says when the forecast has changed."""

from collections.abc import Sequence

from nbmem.model.forecast import Forecast
from nbmem.model.gpus import Gpu
from nbmem.watchdog.trend import LEAST_SECONDS, Trend

_PERIOD_SECONDS = 1.0


class Forecaster:
    def __init__(self, since: float) -> None:
        self.latest: Forecast | None = None
        self._trends: dict[int | None, Trend] = {}
        self._due = since + LEAST_SECONDS

    def add(self, now: float, own: int, room: int, gpus: Sequence[Gpu]) -> bool:
        """Returns whether there is news in `latest`. `room` is what RAM has left for `own`."""
        pools: dict[int | None, tuple[int, int]] = {None: (own, own + room)}
        for gpu in gpus:
            if gpu.live is not None and gpu.room is not None and not gpu.unified:
                pools[gpu.index] = gpu.live, gpu.live + gpu.room
        for key, (size, _) in pools.items():
            if key not in self._trends:
                self._trends[key] = Trend(key)
            self._trends[key].add(now, size)
        if now < self._due:
            return False
        self._due, earlier = now + _PERIOD_SECONDS, self.latest
        forecasts = (self._trends[key].forecast(now, limit) for key, (_, limit) in pools.items())
        self.latest = min(filter(None, forecasts), key=lambda f: f.seconds_left, default=None)
        return self.latest != earlier
