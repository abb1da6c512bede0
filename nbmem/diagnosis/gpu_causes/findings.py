"""The words for each cause of a failed GPU allocation. Live rules add the user's own names."""

from collections.abc import Callable, Sequence

from nbmem.diagnosis.gpu_causes.ranking import GpuFailure
from nbmem.model.explanation import Cause
from nbmem.model.findings import Finding, Remedy
from nbmem.model.frameworks import FRAMEWORKS, without_preallocation
from nbmem.model.gpus import GpuProcess
from nbmem.model.sizes import format_size

_LISTED = 5


def cause_findings(failure: GpuFailure, causes: Sequence[Cause]) -> tuple[Finding, ...]:
    """One for each cause, coded like it (`live-tensors`); one for two that cannot be told apart."""
    if failure.outside is None and "other_processes" in causes:
        causes = [cause for cause in causes if cause != "non_framework"]
    return tuple(_WORDS[cause](failure) for cause in causes)


def failure_figures(failure: GpuFailure) -> tuple[str, ...]:
    """`Asked for 2.0 GiB; 0.6 GiB of 15.0 GiB was free.`"""
    parts = []
    if failure.requested is not None:
        parts.append(f"Asked for {format_size(failure.requested)}")
    if failure.free is not None:
        whole = f" of {format_size(failure.capacity)}" if failure.capacity else ""
        parts.append(f"{format_size(failure.free)}{whole} was free")
    return ("; ".join(parts) + ".",) if parts else ()


def name_processes(processes: Sequence[GpuProcess]) -> str:
    """The largest few: pid, name and size."""
    largest = sorted(processes, key=lambda process: process.used or 0, reverse=True)
    names = [
        f"pid {process.pid}"
        + (f" ({process.name})" if process.name else "")
        + (f" holds {format_size(process.used)}" if process.used is not None else "")
        for process in largest[:_LISTED]
    ]
    more = f"; and {len(largest) - _LISTED} more" if len(largest) > _LISTED else ""
    return "; ".join(names) + more


def _share(size: int | None, failure: GpuFailure) -> str:
    return f"{format_size(size)} ({(size or 0) / failure.whole:.0%})"


def _without_it(size: int, failure: GpuFailure) -> tuple[str, ...]:
    if failure.shortfall is None:
        return ()
    if size >= failure.shortfall:
        return ("With that memory back, the request would fit.",)
    return (f"That alone is not enough: the request is {format_size(failure.shortfall)} short.",)


def _live_tensors(failure: GpuFailure) -> Finding:
    arrays = failure.framework.arrays
    evidence = [f"This process's own {arrays} hold {_share(failure.allocated, failure)}."]
    if failure.shortfall:
        evidence.append(f"The request is {format_size(failure.shortfall)} short.")
    if failure.capacity and failure.pooled > failure.capacity:
        evidence.append("That is more than the GPU has: the driver had spilled into system RAM.")
    is_most = (failure.allocated or 0) > failure.whole / 2
    is_full = is_most and failure.cached < failure.whole / 10
    verb = "fill" if is_full else "take most of" if is_most else "take part of"
    title = f"Live {arrays} {verb} the GPU"
    return Finding("live-tensors", title, tuple(evidence), (), "error")


def _fragmentation(failure: GpuFailure) -> Finding:
    evidence = (
        f"PyTorch has reserved {_share(failure.cached, failure)} that no tensor uses. With the "
        f"free memory that would cover the {format_size(failure.requested)}, but it lies in "
        "pieces between live tensors.",
    )
    remedies = [Remedy("Give batches one fixed shape, so that freed blocks fit the next request.")]
    if not failure.expandable_segments and failure.backend != "xpu":
        variable = f"PYTORCH_{'HIP' if failure.backend == 'hip' else 'CUDA'}_ALLOC_CONF"
        setting = Remedy(
            "Let segments grow in place: restart, and run this before importing torch.",
            f'import os\nos.environ["{variable}"] = "expandable_segments:True"',
            failure.cached,
            "on Windows or before PyTorch 2.1, set max_split_size_mb:128 instead",
        )
        remedies.insert(0, setting)
    title = "Enough is reserved, but in pieces too small"
    return Finding("fragmentation", title, evidence, tuple(remedies), "error")


def _other_processes(failure: GpuFailure) -> Finding:
    held, (name, _, arrays, *_) = _share(failure.rest, failure), failure.framework
    look = Remedy("See who holds the GPU.", "!nvidia-smi")
    if failure.outside is None:
        title = f"Something other than {name}'s {arrays} holds the GPU"
        evidence = [
            f"{held} is neither free nor {name}'s. These figures cannot tell other processes "
            "from another library in this one, such as TensorFlow or JAX."
        ]
    else:
        title = "Other processes hold the GPU"
        evidence = [f"They hold {held}; this process holds {format_size(failure.process_used)}."]
    if failure.neighbours:
        evidence.append(f"On the GPU: {name_processes(failure.neighbours)}.")
    if failure.presumed_pid is not None:
        evidence.append(f"By its size, process {failure.presumed_pid} is this one.")
    end = Remedy(
        "Shut down the kernels and jobs on it that are yours, or use another GPU.",
        returns=None if failure.outside is None else failure.rest,
        cost="their unsaved work is lost",
    )
    is_named = bool(failure.neighbours) and all(process.name for process in failure.neighbours)
    evidence += _without_it(failure.rest, failure)
    remedies = (end,) if is_named else (look, end)
    return Finding("other-processes", title, tuple(evidence), remedies, "error")


def _non_framework(failure: GpuFailure) -> Finding:
    outside, name = failure.outside or 0, failure.framework.name
    evidence = [
        f"This process holds {format_size(failure.process_used)}, and "
        f"{_share(outside, failure)} lies outside {name}'s pool: more than a context takes."
    ]
    if failure.presumed_pid is not None:
        evidence.append(f"By its size, process {failure.presumed_pid} is this one.")
    if failure.backend == "mps":
        remedy = Remedy("Give inputs a few fixed shapes: Metal keeps a compiled graph for each.")
    else:
        remedy = Remedy(
            "If TensorFlow or JAX is loaded, even by another package, it takes most of the GPU "
            "at its first use. Restart, and run this before any import.",
            without_preallocation(FRAMEWORKS.values()),
        )
    title = f"This process holds GPU memory outside {name}"
    evidence += _without_it(outside, failure)
    return Finding("non-framework", title, tuple(evidence), (remedy,), "error")


def _process_limit(failure: GpuFailure) -> Finding:
    is_mps = failure.backend == "mps"
    counted = failure.process_used if is_mps else failure.pooled
    evidence = (
        f"It may use {format_size(failure.allowed)}. It had {format_size(counted)}, and asked "
        f"for {format_size(failure.requested)} more."
    )
    if failure.framework.remedy:
        remedy = failure.framework.remedy
    elif is_mps:
        remedy = Remedy(
            "`PYTORCH_MPS_HIGH_WATERMARK_RATIO` sets the limit.",
            cost="the GPU shares the Mac's RAM, so a higher one can freeze the system",
        )
    else:
        # The function takes CUDA's ordinal, which `device` need not be; it defaults to the current.
        remedy = Remedy(
            "Lift the limit, which `set_per_process_memory_fraction` or the allocator setting "
            "`per_process_memory_fraction` has set.",
            "torch.cuda.set_per_process_memory_fraction(1.0)",
            failure.capacity and failure.allowed and failure.capacity - failure.allowed,
            "others on the GPU get less",
        )
    title = "This process reached its own limit"
    return Finding("process-limit", title, (evidence,), (remedy,), "error")


def _request_too_large(failure: GpuFailure) -> Finding:
    requested = failure.requested or 0
    room = f"{format_size(failure.whole)} beside the context" if failure.whole else "any device"
    evidence = f"One block of {format_size(requested)} cannot fit in {room}, whatever is freed."
    remedies = []
    if requested > 4 * failure.whole:
        mistake = "an unintended broadcast, such as `(n, 1)` against `(n,)`, or an n × n matrix"
        remedies.append(Remedy(f"Check the shapes on the failing line for {mistake}."))
    if failure.whole:
        pieces = requested // max(failure.free or 0, failure.whole // 4, 1) + 1
        remedies.append(Remedy(f"Compute that step in at least {pieces:,} chunks."))
    title = "One request is larger than the GPU"
    return Finding("request-too-large", title, (evidence,), tuple(remedies), "error")


_WORDS: dict[Cause, Callable[[GpuFailure], Finding]] = {
    "live_tensors": _live_tensors,
    "fragmentation": _fragmentation,
    "other_processes": _other_processes,
    "non_framework": _non_framework,
    "process_limit": _process_limit,
    "request_too_large": _request_too_large,
}
