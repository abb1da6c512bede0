"""The findings under a cluster's failure, and under a result that the kernel has no room for."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.clusters import ClusterFailure
from nbmem.model.explanation import Explanation
from nbmem.model.findings import Draft, Finding, Remedy
from nbmem.model.sizes import GIB, MIB, format_size

# A task has its input, its output and temporaries, beside the results that the worker keeps.
_CHUNKS_FOR_A_THREAD = 12
_USUAL_CHUNK = 32 * MIB
_FETCHING = "compute|collect|toPandas|toArrow|gather"
_DEFAULTS = {"spark.executor.memoryOverhead": "384m"}
_UNITS = {"k": 1 << 10, "m": MIB, "g": GIB, "t": 1 << 40}
_SAMPLE_ROWS = 100_000


class Chunked(NamedTuple):
    """A Dask array's largest chunk."""

    shape: tuple[int, ...]
    item_size: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size


def explain_failure(
    failure: ClusterFailure, setup: Setup, arrays: Mapping[str, Chunked], result: int | None = None
) -> Explanation:
    """`arrays` are the variables that the failing statement needs; `result` is what it fetches."""
    sizes = {"process_used": failure.size, "allowed": failure.limit}
    facts = {name: size for name, size in sizes.items() if size}
    if failure.kind == "dask":
        title = f"A Dask worker {'ran out of memory' if failure.is_confirmed else 'died'}"
        size = f"was last seen at {format_size(failure.size)}" if failure.size else "was not seen"
        limit = f"its limit is {format_size(failure.limit)}" if failure.limit else "it has no limit"
        finding = _killed_worker(failure, setup, arrays)
        if failure.is_confirmed and failure.task.startswith("finalize"):
            way = "one worker, where it is joined on its way to the kernel"
            finding = result_too_large(_failing(setup), setup, result, way) or finding
        return Explanation(
            "oom_kill" if failure.is_confirmed else "none",
            "dask",
            title,
            facts,
            findings=(finding,),
            figures=(f"It was running `{failure.task}`, and {size}; {limit}.",),
        )
    title = {
        "result": "Spark refused to bring so large a result to the driver",
        "driver": "Spark's driver ran out of memory",
    }.get(failure.sort, "A Spark executor ran out of memory")
    value = failure.value or f"{_DEFAULTS.get(failure.setting, '1g')}, its default"
    figure = f"`{failure.setting}` is {value}."
    if failure.size:
        figure = f"The result had reached {format_size(failure.size)}; {figure}"
    facts = {"requested": failure.size} if failure.size else {}
    findings = (_spark_setting(failure, setup),)
    return Explanation("host_oom", "spark", title, facts, findings=findings, figures=(figure,))


def result_too_large(
    statement: str, setup: Setup, size: int | None, destination: str
) -> Finding | None:
    """For a statement that fetches from Dask or Spark. `size` is the result's."""
    call = rewrites.call_of(statement, _FETCHING)
    if call is None:
        return None
    name = rewrites.last_name(call.func)
    whole = format_size(size) if size else "the whole result"
    title = f"`{name}()` brings {whole} into {destination}"
    remedies = [_sampled(statement, setup)]
    if name == "compute":
        kept = setup.at(statement, lambda text: re.sub(r"\bcompute\(", "persist(", text))
        text = "Leave it with Dask, and compute only what you reduce it to."
        remedies = [rewrites.draft(text, kept.edits if kept else (), size, "it stays a collection")]
    remedies.append(Remedy("Or write it to files from the workers, as Parquet or Zarr."))
    return Finding("result-too-large", title, (), tuple(filter(None, remedies)), "error")


def _failing(setup: Setup) -> str:
    return setup.statements[0].old or "" if setup.statements else ""


def _sampled(statement: str, setup: Setup) -> Remedy | None:
    def limited(text: str) -> str | None:
        methods = ("toPandas", "toArrow", "collect")
        return rewrites.with_call_before(text, methods, f".limit({_SAMPLE_ROWS:_})")

    changed = None if ".rdd" in statement else setup.at(statement, limited)
    text = "Bring only a part, or aggregate in Spark first."
    return rewrites.draft(text, changed.edits, None, "changes the results") if changed else None


def _killed_worker(failure: ClusterFailure, setup: Setup, arrays: Mapping[str, Chunked]) -> Finding:
    if not failure.is_confirmed:
        evidence = "A crash in native code, or a kill from outside, looks the same."
        logs = Remedy("Read the workers' logs, or call the function on one chunk in the kernel.")
        title = "Nothing shows that it was for want of memory"
        return Finding("cluster-worker-died", title, (evidence,), (logs,))
    room = failure.limit or failure.size or GIB
    target = max(MIB, min(_USUAL_CHUNK * 4, room // failure.threads // _CHUNKS_FOR_A_THREAD))
    largest = max(arrays, key=lambda name: arrays[name].size, default="")
    title = "One task needs more than a worker has"
    if failure.threads > 1:
        title = f"Its {failure.threads} threads share that limit, and their tasks do not fit"
    if largest and arrays[largest].size > target:
        title = f"`{largest}` has chunks of {format_size(arrays[largest].size)}, too large for it"
    remedies = [_smaller_chunks(setup, arrays, target), _fewer_threads(failure, setup)]
    remedies.append(Remedy("Give each worker a higher `memory_limit`, or each task less to do."))
    return Finding("cluster-worker-killed", title, (), tuple(filter(None, remedies)), "error")


def _smaller_chunks(setup: Setup, arrays: Mapping[str, Chunked], target: int) -> Remedy | None:
    def rewrite(text: str) -> str | None:
        tree = rewrites.parse(text)
        name = ast.unparse(tree.targets[0]) if isinstance(tree, ast.Assign) else ""
        calls = (node for node in ast.walk(tree or ast.Pass()) if isinstance(node, ast.Call))
        for call in calls:
            function = re.escape(rewrites.last_name(call.func))
            if option := _smaller_option(call, arrays.get(name), target):
                return rewrites.with_keywords(text, function, option)
        return None

    changed = setup.changed(rewrite, everywhere=True)
    for name, array in arrays.items() if changed is None else ():
        if array.size > target:
            line = f"{name} = {name}.rechunk({_cut(array, target)})"
            changed = (changed or setup).after(name, line)
    text = "Use smaller chunks, so that several fit in a worker at once."
    return rewrites.draft(text, changed.edits, None, "more tasks") if changed else None


def _smaller_option(call: ast.Call, array: Chunked | None, target: int) -> dict[str, object]:
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    megabytes = f'"{target // MIB}MiB"'
    if "chunks" in given and not isinstance(given["chunks"], ast.Dict):
        is_small = array and array.size <= target
        return {} if is_small else {"chunks": _cut(array, target) if array else megabytes}
    if "partition_size" in given:
        return {"partition_size": megabytes}
    if "blocksize" in given or ast.unparse(call.func) == "dd.read_csv":
        return {"blocksize": f'"{max(1, target // MIB // 4)}MiB"'}  # parsed text is far larger
    if type(count := getattr(given.get("npartitions"), "value", None)) is int:
        return {"npartitions": count * 8}
    return {}


def _cut(array: Chunked, target: int) -> tuple[int, ...]:
    """Cuts the first axes, so that a function of whole rows still gets them."""
    shape = list(array.shape)
    for axis, length in enumerate(shape):
        rest = math.prod(shape) * array.item_size // length
        shape[axis] = max(1, min(length, int(float(f"{target // rest:.1g}"))))
    return tuple(shape)


def _fewer_threads(failure: ClusterFailure, setup: Setup) -> Remedy | None:
    if failure.threads == 1:
        return None
    cluster = setup.with_keywords("LocalCluster", threads_per_worker=1)
    changed = cluster or setup.changed(
        lambda text: re.sub(r"\b(threads_per_worker *= *)\d+", r"\g<1>1", text)
    )
    text = (
        "Give each worker one thread (`threads_per_worker=1`), so that a task has all its memory."
    )
    return rewrites.draft(text, changed.edits if changed else (), None, "fewer tasks run at once")


def _spark_setting(failure: ClusterFailure, setup: Setup) -> Finding:
    setting, statement = failure.setting, _failing(setup)
    present = _jvm_size(failure.value or _DEFAULTS.get(setting, "1g"))
    value = f"{math.ceil(max(present * 4, (failure.size or 0) * 4) / GIB)}g"

    def rewrite(text: str) -> str | None:
        if "getOrCreate" not in text:
            return None
        given = rf"""({re.escape(setting)}["']\s*[,:]\s*)(["'][^"']*["']|[\w.]+)"""
        new, count = re.subn(given, rf'\1"{value}"', text)
        option = f".config({json.dumps(setting)}, {json.dumps(value)})"
        return new if count else rewrites.with_call_before(text, ("getOrCreate",), option)

    changed = setup.changed(rewrite)
    text = f"Set `{setting}` to {value}. It must be set before the session starts."
    cost = "restart the kernel, since a running JVM ignores it"
    raised = Remedy(text, cost=cost)
    if changed:
        raised = Draft(text, cost=cost, edits=changed.edits, is_for_a_restart=True)
    remedies = [raised, _sampled(statement, setup)]
    title = {
        "result": "The tasks' results together are over the limit",
        "executor": "A task needed more than the executor's heap",
        "overhead": "The executor's container was killed for what it used beside the heap",
    }.get(failure.sort, "The driver's heap is too small")
    if failure.sort == "driver" and failure.is_local:
        title += ", and in local mode it is the executor too"
    if failure.sort == "executor" or (failure.sort == "driver" and failure.is_local):
        remedies.append(Remedy("Or split the data into more partitions, with `repartition`."))
    evidence = ("The JVM has ended, and its caches with it.",) * failure.has_ended
    return Finding("spark-memory", title, evidence, tuple(filter(None, remedies)), "error")


def _jvm_size(text: str) -> int:
    match = re.match(r"(\d+) *([kmgt]?)", text.lower())
    return int(match[1]) * _UNITS.get(match[2], MIB) if match else GIB
