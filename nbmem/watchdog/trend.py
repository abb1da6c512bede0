"""Tells a steady rise of one pool's floor from warm-up, a saw-tooth and a cache that levels off."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbmem.model.forecast import Forecast
from nbmem.model.sizes import KIB, MIB

LEAST_SECONDS = 15
_HORIZON = 10  # times as long as it has been rising
_WINDOWS = 5
_MOST_STRETCHES = 400
_FIRST_STRETCH_SECONDS = 0.5
_LEAST_RISE = 8 * MIB
_STALLED_SECONDS = 4
_LEVEL = 16 * KIB


class _Stretch(NamedTuple):
    start: float
    low: int
    low_at: float
    high: int


class _Rise(NamedTuple):
    rate: float
    peak_rate: float
    seconds: float
    swing: float
    """How far above its floor it goes."""
    floor: _Stretch


class Trend:
    """Takes constant memory and time, however long the cell runs."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._stretches: list[_Stretch] = []
        self._width = _FIRST_STRETCH_SECONDS
        self._rise: _Rise | None = None

    def add(self, time: float, size: int) -> None:
        new, stretches = _Stretch(time, size, time, size), self._stretches
        if stretches and time < stretches[-1].start + self._width:
            stretches[-1] = _joined([stretches[-1], new])
        else:
            stretches.append(new)
        if len(stretches) > _MOST_STRETCHES:
            self._stretches = [_joined(stretches[n : n + 2]) for n in range(0, len(stretches), 2)]
            self._width *= 2

    def forecast(self, now: float, limit: int) -> Forecast | None:
        """`limit` is the size at which the pool is full."""
        age = now - self._stretches[0].start if self._stretches else 0
        ladder = (LEAST_SECONDS * 1.2**n for n in itertools.count())
        spans = itertools.takewhile(lambda span: span <= age, ladder)
        rises = [rise for span in spans if (rise := self._rise_over(now, span, limit))]
        rise = rises[-1] if rises else self._rise
        if rise is None or self._has_stalled(now, rise):
            self._rise = None
            return None
        peak = rise.floor.low + rise.rate * (now - rise.floor.low_at) + rise.swing
        left = max(0, limit - peak) / rise.peak_rate
        # Once it has been said, it is not taken back for a little more than that.
        if left > rise.seconds * _HORIZON * (2 if self._rise else 1):
            self._rise = None
            return None
        self._rise = rise
        return Forecast(self._gpu, round(rise.rate), round(left, 1), round(rise.seconds, 1))

    def _rise_over(self, now: float, span: float, limit: int) -> _Rise | None:
        width = span / _WINDOWS
        edges = [now - span + n * width for n in range(_WINDOWS + 1)]
        parts = [self._between(start, end) for start, end in itertools.pairwise(edges)]
        if not all(parts):
            return None
        windows = list(map(_joined, parts))
        steps = [later.low - earlier.low for earlier, later in itertools.pairwise(windows)]
        mean = sum(steps) / len(steps)
        if sum(steps) < _LEAST_RISE or not all(0.5 * mean <= step <= 1.6 * mean for step in steps):
            return None
        last, before = windows[-1], self._between(0, edges[-2])
        if last.high < max(stretch.high for stretch in before) + mean / 4:
            return None  # the tooth of a saw, which has been this high before
        early, late = (_rate(*ends) for ends in (windows[:3:2], windows[2::2]))
        rate = _rate(windows[0], last)
        # If its steps go on shrinking as they have, does it get there at all?
        if late < early and late * 2 * width * late / (early - late) < limit - last.high:
            return None
        prelude = self._between(edges[0] - 2 * width, edges[0])
        faster = _rate(_joined(prelude), windows[0]) / rate if prelude else 1
        if late < early * 0.8 or 1.35 < faster < 4:
            return None
        swings = [max(s.high - last.low - rate * (s.start - last.low_at) for s in p) for p in parts]
        # Where each step copies all there is, as `concat` does, the peaks rise faster.
        widening = (min(swings[-2:]) - max(swings[:2])) / (2 * width)
        peak_rate = rate + (min(rate, widening * 1.5) if widening > rate / 4 else 0)
        return _Rise(rate, peak_rate, span, max(swings), last)

    def _has_stalled(self, now: float, rise: _Rise) -> bool:
        """Looks at the floor, and at the peaks, which go on rising when the floor is not seen."""
        width = max(_STALLED_SECONDS, 2 * self._width, self._longest_pause(now, rise) * 1.5)
        recent, earlier = self._between(now - width, now + 1), self._between(0, now - width)
        if not recent or not earlier:
            return False
        if _joined(recent).high < rise.floor.low:
            return True
        middle, least = len(recent) // 2, rise.rate * width / 10
        has_floor_risen = middle and _joined(recent[middle:]).low > _joined(recent).low + least
        return not has_floor_risen and _joined(recent).high < _joined(earlier).high + least

    def _longest_pause(self, now: float, rise: _Rise) -> float:
        """Returns the longest time between two new highs, as between the steps of a staircase."""
        highest, times = 0, []
        for stretch in self._between(now - rise.seconds * 1.5, now):
            if stretch.high > highest + rise.rate * self._width / 10:
                highest = stretch.high
                times.append(stretch.start)
        return max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)

    def _between(self, start: float, end: float) -> list[_Stretch]:
        first, last = (bisect.bisect_left(self._stretches, (time,)) for time in (start, end))
        return self._stretches[first:last]


def _joined(stretches: Sequence[_Stretch]) -> _Stretch:
    """Takes the last moment at the lowest level: a staircase's corners lie on its line."""
    low = min(stretch.low for stretch in stretches)
    lowest = next(stretch for stretch in reversed(stretches) if stretch.low <= low + _LEVEL)
    return lowest._replace(start=stretches[0].start, low=low, high=max(s.high for s in stretches))


def _rate(earlier: _Stretch, later: _Stretch) -> float:
    return (later.low - earlier.low) / (later.low_at - earlier.low_at)
