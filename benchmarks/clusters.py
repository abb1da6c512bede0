"""What a cluster adds to each cell: Dask with 100,000 results, and with its scheduler frozen.

python -m benchmarks.clusters
"""

import tempfile
from collections.abc import Iterator

from benchmarks.kernels import interleaved, kernel, print_table, round_trip
from tests.clusters.test_spark import CACHE, SESSION
from tests.rigs.dask_cluster import DaskCluster

RUNS = 100
KEYS = 100_000
SCATTER = (
    f"kept = [client.scatter(list(range(n, n + 5000)), hash=False) for n in range(0, {KEYS}, 5000)]"
)


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder, kernel() as bare:

        def added(notebook) -> str:
            plain, tracked = interleaved([(bare, "x = 1"), (notebook, "x = 1")], RUNS)
            records = f"nbmem.history()[-{RUNS}:]"
            known = notebook.evaluate(f"sum(r.clusters[0].after is not None for r in {records})")
            return f"{(tracked - plain) * 1000:.1f} (figures in {known} of {RUNS})"

        cluster = DaskCluster(folder)
        try:
            with kernel("%load_ext nbmem", cluster.connect, SCATTER) as notebook:
                yield [f"Dask, {KEYS:,} results", added(notebook)]
                usual = round_trip(bare, "x = 1")
                cluster.process.suspend()
                first = round_trip(notebook, "x = 1") - usual
                yield ["The first cell after its scheduler froze", f"{first * 1000:.1f}"]
                yield ["The cells after that", added(notebook)]
        finally:
            cluster.kill()
        local = "%env SPARK_LOCAL_IP=127.0.0.1"
        with kernel("%load_ext nbmem", local, SESSION, CACHE) as notebook:
            yield ["Spark, with a cached frame", added(notebook)]


if __name__ == "__main__":
    print_table(["", "ms added to `x = 1`"], rows())
