"""What the benchmarks share: fresh kernels, and timing them in turn."""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

from tests.rigs.notebook import Notebook


@contextlib.contextmanager
def kernel(
    *setup: str, python: str = sys.executable, launcher: Sequence = ()
) -> Iterator[Notebook]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        notebook = Notebook(folder, load=False, python=python, launcher=launcher, tcp=True)
        try:
            for source in setup:
                notebook.run(source)
            yield notebook
        finally:
            notebook.close()


def round_trip(notebook: Notebook, source: str) -> float:
    """Seconds from the request until the kernel has replied and is idle."""
    started = time.perf_counter()
    notebook.run(source)
    return time.perf_counter() - started


def interleaved(
    runs: Sequence[tuple[Notebook, str]], count: int, pick: Callable = statistics.median
) -> list[float]:
    """Each kernel's typical round trip. They take turns, so that drift hits all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for turn in range(count):
        for position in range(len(runs))[:: 1 if turn % 2 else -1]:
            times[position].append(round_trip(*runs[position]))
    return [pick(series) for series in times]


def print_table(header: Sequence[str], rows: Iterator[Sequence[object]]) -> None:
    """As Markdown, row by row while they are measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
