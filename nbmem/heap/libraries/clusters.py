"""Dask's and Spark's handles to remote data, and the connections that are no holders at all."""

from nbmem.heap.parts import TypeReader

_CONNECTIONS = ("Client", "Cluster", "Server", "SparkSession", "SparkContext", "JavaObject")
# Of workers in this process, whose results count as the cluster's.
_STORES = ("WorkerState", "WorkerMemoryManager", "SpillBuffer")

READERS = {
    # A future leads to its client's event loop, and through that to any worker in this process.
    "Future": TypeReader(family="object", is_remote=True, is_closed=True),
    **dict.fromkeys(["DataFrame", "RDD"], TypeReader(family="object", is_remote=True)),
    **dict.fromkeys(_CONNECTIONS + _STORES, TypeReader(family="object", is_closed=True)),
}
