"""Failures on a cluster."""

from nbmem.diagnosis.oom.clusters import Chunked, explain_failure, result_too_large
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.clusters import ClusterFailure
from nbmem.model.sizes import GIB
from tests.diagnosis.case import finds


@finds("cluster-worker-killed", on=True, not_on=False)
@finds("cluster-worker-died", on=False, not_on=True)
def killed_worker(is_confirmed):
    failure = ClusterFailure(
        kind="dask", sort="worker", is_confirmed=is_confirmed, limit=4 * GIB, threads=4
    )
    setup = Setup.of(["x.sum().compute()", "x = da.from_zarr(path)", "cluster = LocalCluster()"])
    return explain_failure(failure, setup, {"x": Chunked((50_000, 5000), 8)}).findings


@finds("spark-memory", on="spark", not_on="dask")
def executor_heap(kind):
    failure = ClusterFailure(kind=kind, sort="executor", setting="spark.executor.memory")
    setup = Setup.of(["df.count()", "spark = SparkSession.builder.getOrCreate()"])
    return explain_failure(failure, setup, {}).findings


@finds("result-too-large", on="table = df.toPandas()", not_on="df.show()")
def fetch(statement):
    return [result_too_large(statement, Setup.of([statement]), None, "this kernel")]
