"""Memory errors that are known only from their text."""

from nbmem.diagnosis.from_log.explanation import explain_message
from nbmem.model.message import Array, Message
from nbmem.model.sizes import GIB, MIB
from tests.diagnosis.case import finds

FULL = {
    "requested": 2 * GIB,
    "capacity": 16 * GIB,
    "free": GIB // 2,
    "allocated": 15 * GIB,
    "reserved": 15 * GIB,
    "process_used": 15 * GIB + GIB // 2,
}


def own(pool, outside):
    return {"allocated": pool, "reserved": pool, "process_used": pool + outside}


@finds("live-tensors", on={}, not_on=own(GIB, GIB // 2))
@finds("request-too-large", on={"requested": 16 * GIB}, not_on={"requested": 15 * GIB})
@finds("fragmentation", on={"allocated": 12 * GIB}, not_on={"allocated": 13 * GIB})
@finds("other-processes", on=own(13 * GIB, GIB // 2), not_on=own(14 * GIB, GIB // 2))
@finds("non-framework", on=own(12 * GIB, 3 * GIB), not_on=own(13 * GIB, 2 * GIB))
@finds("process-limit", on={"allowed": 15 * GIB}, not_on={"allowed": 16 * GIB})
def pytorch_figures(changes):
    return explain_message(Message("gpu_oom", "pytorch", FULL | changes)).findings


@finds("cause-not-in-text", on=("cupy", "allocation"), not_on=("cupy", "pool-limit"))
@finds("pool-limit", on=("cupy", "pool-limit"), not_on=("cupy", "allocation"))
@finds("no-room-for-library", on=("nccl", "outside-allocator"), not_on=("nccl", "allocation"))
@finds("program-too-large", on=("jax", "compiled-program"), not_on=("jax", "allocation"))
@finds("startup-share", on=("vllm", "startup-share"), not_on=("vllm", "kv-cache"))
@finds("kv-cache-too-small", on=("vllm", "kv-cache"), not_on=("vllm", "startup-share"))
@finds("too-large-for-gpu", on=("sglang", "weights"), not_on=("cupy", "allocation"))
def gpu_error(wording):
    origin, topic = wording
    facts = {"requested": 20 * GIB if topic == "compiled-program" else GIB, "capacity": 16 * GIB}
    return explain_message(Message("gpu_oom", origin, facts | {"free": 500 * MIB}, topic)).findings


@finds("ram-refused", on=("numpy", "allocation"), not_on=("numpy", "commit"))
@finds("commit-refused", on=("python", "commit"), not_on=("python", "allocation"))
@finds("pinned-memory", on=("pytorch", "pinned"), not_on=("pytorch", "allocation"))
@finds("pool-limit", on=("duckdb", "pool-limit"), not_on=("duckdb", "allocation"))
def ram_error(wording):
    origin, topic = wording
    array = Array((50_000, 50_000), "float64")
    message = Message("host_oom", origin, {"requested": 8 * 50_000**2}, topic, array=array)
    return explain_message(message).findings


@finds("killed-by-signal", on=("shell", "sigkill"), not_on=("linux", "oom-killer"))
@finds("job-limit", on=("slurm", "job-limit"), not_on=("slurm", "sigkill"))
@finds("container-limit", on=("kubernetes", "container-limit"), not_on=("kubernetes", "evicted"))
@finds("node-low-on-ram", on=("kubernetes", "evicted"), not_on=("kubernetes", "container-limit"))
@finds("worker-budget", on=("dask", "worker-budget"), not_on=("dask", "worker-killed"))
def kill(wording):
    origin, topic = wording
    facts = {"process_used": 8 * GIB, "allowed": 8 * GIB}
    return explain_message(Message("oom_kill", origin, facts, topic)).findings
