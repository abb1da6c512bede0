"""The watchdog's samples, read back from a journal for a report or a budget."""

from collections.abc import Iterable, Sequence

from nbmem.journal.entries import Entry
from nbmem.journal.validation import is_valid
from nbmem.model.cells import Point
from nbmem.model.readings import Status
from nbmem.model.report import StatusSample

_MAX_POINTS = 600


def samples_in(entries: Iterable[Entry]) -> list[StatusSample]:
    samples = (entry for entry in entries if entry.kind == "sample" and is_valid(entry))
    return [StatusSample(entry.time, Status.from_dict(entry.data)) for entry in samples]


def timeline(samples: Sequence[StatusSample]) -> tuple[Point, ...]:
    """Returns samples timed from the first, thinned to each stretch's highest figures."""
    points = [_point(sample, samples[0].time) for sample in samples]
    step = len(points) // _MAX_POINTS + 1
    return tuple(_highest(points[i : i + step]) for i in range(0, len(points), step))


def _point(sample: StatusSample, start: float) -> Point:
    live = [gpu.live for gpu in sample.status.gpus if gpu.live is not None]
    return Point(round(sample.time - start, 3), sample.status.ram.tree, sum(live) if live else None)


def _highest(points: Sequence[Point]) -> Point:
    gpu = max((point.gpu for point in points if point.gpu is not None), default=None)
    return Point(points[0].seconds, max(point.ram for point in points), gpu)
