"""The samples of the running cell, in bounded memory, with no peak lost."""

from collections.abc import Sequence
from typing import NamedTuple

from nbmem.model.cells import Point

_MAX_SAMPLES = 1024
_CHART_POINTS = 120


class CellSample(NamedTuple):
    time: float
    resident: int
    mapped_files: int
    tree: int
    gpu_live: int | None
    gpu_process: dict[int, int]


class CellSamples:
    def __init__(self) -> None:
        self._samples: list[CellSample] = []

    def add(self, sample: CellSample) -> None:
        self._samples.append(sample)
        if len(self._samples) > _MAX_SAMPLES:
            self._samples = _merged(self._samples, _MAX_SAMPLES // 2)

    def forget_before(self, time: float) -> None:
        self._samples = self._since(time)

    def peak(self, since: float) -> CellSample:
        return _highest(self._since(since) or [CellSample(since, 0, 0, 0, None, {})])

    def timeline(self, since: float) -> tuple[Point, ...]:
        return tuple(
            Point(round(sample.time - since, 3), sample.tree, sample.gpu_live)
            for sample in _merged(self._since(since), _CHART_POINTS)
        )

    def _since(self, time: float) -> list[CellSample]:
        return [sample for sample in self._samples if sample.time >= time]


def _merged(samples: list[CellSample], count: int) -> list[CellSample]:
    if len(samples) <= count:
        return samples
    start, span = samples[0].time, (samples[-1].time - samples[0].time) or 1
    stretches: dict[int, list[CellSample]] = {}
    for sample in samples:
        stretches.setdefault(int((sample.time - start) / span * count), []).append(sample)
    return [_highest(stretch) for stretch in stretches.values()]


def _highest(samples: Sequence[CellSample]) -> CellSample:
    process: dict[int, int] = {}
    for sample in samples:
        for index, size in sample.gpu_process.items():
            process[index] = max(size, process.get(index, 0))
    return CellSample(
        samples[0].time,
        max(sample.resident for sample in samples),
        max(sample.mapped_files for sample in samples),
        max(sample.tree for sample in samples),
        max((s.gpu_live for s in samples if s.gpu_live is not None), default=None),
        process,
    )
