"""Getting the size of a million members from a few thousand, without missing the one large one."""

import gc
import itertools
import math
import operator
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nbmem.heap import libraries, safe_iteration
from nbmem.heap.layouts import Kind, Layouts
from nbmem.heap.parts import WideContainer
from nbmem.model.sizes import KIB, MIB

SAMPLE_LIMIT = 20_000

_LARGE = 256 * KIB
_DEPTH = 5
_COMMON = 64
"""With more large members than this, sampling will meet its share of them."""
_NUMBERS = {int, float, bool, type(None)}
_PLAIN_HASH: object = object.__hash__
_SKIPS_A_SECOND = 10_000_000
_SCANNED = (Kind.ATOM, Kind.COMPOSITE, Kind.OPAQUE)


def in_random_order(wide: WideContainer, seconds: float) -> Iterator[object]:
    """Returns up to `SAMPLE_LIMIT` members, of which any first few are a fair sample."""
    if wide.pick:
        # Steps of the golden ratio spread evenly, and fall in with no period in the data.
        stride = round(wide.length * (math.sqrt(5) - 1) / 2)
        while math.gcd(stride, wide.length) != 1:
            stride += 1
        turns = range(1, min(wide.length, SAMPLE_LIMIT) + 1)
        return map(wide.pick, (turn * stride % wide.length for turn in turns))
    affordable = max(1000, int(seconds * _SKIPS_A_SECOND / 4))
    reach = min(wide.length, affordable)
    step = -(-reach // min(SAMPLE_LIMIT, max(1000, affordable // 20)))
    while step > 1 and math.gcd(step, 2 * 3 * 5 * 7) != 1:
        step += 1
    sample = list(itertools.islice(safe_iteration.begun_late(wide.members), 0, reach, step))
    random.Random(0).shuffle(sample)
    return (sample.pop() for _ in range(len(sample)))


class Scan:
    """Searches all members at the speed of C for those that are, or hold, something notable."""

    def __init__(
        self, layouts: Layouts, clock: Callable[[], float], wanted: Collection[object]
    ) -> None:
        self._layouts = layouts
        self._clock = clock
        self._wanted = frozenset(wanted)

    def notable_members(self, wide: WideContainer, deadline: float) -> list[object]:
        found: dict[int, object] = {}
        blocks = safe_iteration.in_blocks(wide.members, wide.length)
        while self._clock() < deadline and (block := next(blocks, None)):
            suspects = [block]
            while suspects and self._clock() < deadline:
                block = suspects.pop()
                if not self._has_notable(block):
                    continue
                if len(block) > 1:
                    suspects += [block[: len(block) // 2], block[len(block) // 2 :]]
                elif len(found) < _COMMON:
                    found[id(block[0])] = block[0]
                else:
                    return list(found.values())
        return list(found.values())

    def _has_notable(self, values: list[object]) -> bool:
        for _ in range(_DEPTH):
            if self._wanted and not self._wanted.isdisjoint(map(id, values)):
                return True
            inner: list[object] = []
            for alike in _by_type(values):
                layout = self._layouts.of(alike[0])
                if layout.kind not in _SCANNED or callable(alike[0]):
                    continue
                bulk = layout.reader.bulk if layout.reader else None
                measure: Any = len if _has_plain_length(alike[0]) else bulk or layout.sizeof
                sizes = libraries.attempt(list, map(measure, alike)) or [0]
                unit = 8 if measure is len and layout.kind is Kind.COMPOSITE else 1
                if max(sizes) * unit >= _LARGE:
                    return True
                if layout.kind is not Kind.ATOM and not bulk and sum(sizes) * unit < MIB:
                    inner += gc.get_referents(*alike)
            values = inner
        return False


def _has_plain_length(value: object) -> bool:
    """`len` is three times as fast as `__sizeof__`."""
    return any(type(value) is kind for kind in (str, bytes, dict, list, tuple))


def _by_type(values: list[object]) -> Iterator[list[object]]:
    """Groups members by type, without numbers. Comparing by identity runs no metaclass."""
    types = list(map(type, values))
    # Once the metaclasses are known to be plain, a set is the fastest way to the distinct types.
    if all(meta.__hash__ is _PLAIN_HASH for meta in set(map(type, types))):
        distinct = list(set(types) - _NUMBERS)
    else:
        distinct = list(dict(zip(map(id, types), types, strict=True)).values())
    for kind in distinct:
        yield list(itertools.compress(values, map(operator.is_, types, itertools.repeat(kind))))
