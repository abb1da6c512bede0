"""DuckDB, Spark and the JVM, and the gradient-boosting libraries."""

from dataclasses import replace
from functools import partial

from nbmem.log_parsers.signs import Scene, Sign, Weight
from nbmem.model.message import Message


def _duckdb(message: Message, scene: Scene) -> Message | None:
    start = scene.after.letters[:50]
    if b"failedtooffload" in start:
        return None
    is_the_systems = b"allocationfailure" in start or b"allocateblockofbytes" in start
    return replace(message, topic="allocation") if is_the_systems else message


def _jvm(message: Message, scene: Scene) -> Message:
    """Two of the JVM's `OutOfMemoryError`s are not about its heap."""
    start = scene.after.letters[:70]
    if b"nativethread" in start:
        return replace(message, kind="none", topic="threads")
    return replace(message, topic="off-heap") if b"directbuffer" in start else message


_spark = partial(Sign, "host_oom", "spark")
_remark = partial(Sign, "none", topic="only-a-warning")

_DUCKDB = (
    Sign(
        "host_oom",
        "duckdb",
        "Out of Memory Error: <failed|could not|Allocation failure>",
        "<of size|block of> {requested}",
        "({used}/{allowed} used)",
        topic="pool-limit",
        refine=_duckdb,
    ),
    Sign("none", "duckdb", "failed to offload data block", topic="spill-disk"),
)

_SPARK = (
    Sign("host_oom", "java", "java.lang.OutOfMemoryError!", topic="pool-limit", refine=_jvm),
    Sign(
        "host_oom", "java", "insufficient memory for the Java Runtime Environment", topic="commit"
    ),
    _spark("SparkOutOfMemoryError!", "Unable to acquire {requested}", topic="pool-limit"),
    _spark("Not enough memory to build and broadcast the table", topic="broadcast"),
    _spark(
        "({requested}) is bigger than spark.driver.maxResultSize ({allowed})", topic="result-size"
    ),
    Sign(
        "oom_kill",
        "spark",
        "Container killed by YARN for exceeding <physical |>memory limits",
        "{process_used} of {allowed} physical memory used",
        topic="container-limit",
    ),
    Sign("none", "spark", "Python worker exited unexpectedly", topic="silent-death"),
    _remark("spark", "Not enough space to cache"),
)

_BOOSTING = (
    Sign(
        "gpu_oom",
        "xgboost",
        "Memory allocation error on worker {worker:n}",
        "Free memory: {free:bytes}",
        "Requested memory: {requested:bytes}",
    ),
    Sign("host_oom", "xgboost", "bad_malloc: Failed to allocate {requested}"),
    Sign("gpu_oom", "catboost", "Error: Out of memory. Requested {requested}", "Free {free}"),
    Sign("gpu_oom", "catboost", "NCudaLib::TOutOfMemoryError", weight=Weight.DRIVER),
    Sign("gpu_oom", "catboost", "CUDA error 2: out of memory"),
    _remark("catboost", "less than 75% <gpu|GPU> memory available for training"),
    Sign("gpu_oom", "lightgbm", "<LightGBMError:|Fatal]|^> [CUDA] out of memory"),
    Sign("gpu_oom", "lightgbm", "Memory Object Allocation Failure"),
    Sign("host_oom", "lightgbm", "LightGBMError: Out of Host Memory"),
)

PARSERS = (*_DUCKDB, *_SPARK, *_BOOSTING)
