"""PyTorch: its GPU allocators since 0.4, its CPU allocator, and its loader's workers."""

from dataclasses import replace
from functools import partial

from nbmem.log_parsers.origins import attributed
from nbmem.log_parsers.signs import Scene, Sign, Weight
from nbmem.log_parsers.wording import Wording
from nbmem.model.gpus import GpuProcess
from nbmem.model.message import Message

_PROCESS = Wording("Process {pid:n} has {used} memory in use")

_FIGURES = (
    "<GPU|NPU|XPU> {device:n}<;| has a total>",
    # Before 2.1
    "; {capacity} total capacity",
    "; {allocated} already allocated",
    "allocated; {free} free",
    "free; {cached} cached",
    "<free|allowed|allocated>; {reserved} reserved in total",
    # Since 2.1, which spelled "capacty"
    "total <capacity|capacty> of {capacity}",
    "of which {free} is free",
    "this process has {process_used} memory in use",
    "<free|use>. {allowed} allowed",
    "allocated memory {allocated} is allocated by",
    "and {cached} is reserved by",
)


def _caching_allocator(message: Message, scene: Scene) -> Message | None:
    lead = scene.before.letters[-14:]
    if not lead.endswith(b"outofmemory") and "capacity" not in message.facts:
        return None
    facts = dict(message.facts)
    # Up to 1.3 "cached" left out what was allocated; from 2.1 on "unallocated" does.
    if "allocated" in facts and "cached" in message.extras:
        facts["reserved"] = facts["allocated"] + message.extras["cached"]
    processes = tuple(
        GpuProcess(found.figures["pid"], found.figures.get("used"))
        for found in _PROCESS.find(scene.after)
        if "pid" in found.figures
    )
    is_absurd = b"morethaneb" in scene.after.letters[:40]
    extras = message.extras | ({"at_least": 1 << 60} if is_absurd else {})
    backend = next((b for b in ("hip", "xpu") if lead.startswith(b.encode())), "cuda")
    return replace(message, facts=facts, extras=extras, processes=processes, backend=backend)


def _async_allocator(message: Message, scene: Scene) -> Message:
    """It prints its fraction also when none is set, as a size that no device has."""
    is_printed = b"usersuppliedmemoryfraction" in scene.after.letters
    return replace(message, extras={"prints_fraction": 1}) if is_printed else message


def _in_shared_memory(message: Message, scene: Scene) -> Message | None:
    """The same words are used for files on disk, and for too many open files."""
    line = scene.after.letters[:120]
    is_full = b"nospace" in line or not any(s in line for s in (b"toomany", b"denied", b"nosuch"))
    return message if is_full else None


_gpu = partial(Sign, "gpu_oom", "pytorch")
_host = partial(Sign, "host_oom", "pytorch")
_kill = partial(Sign, "oom_kill", "pytorch", weight=Weight.LANGUAGE)
_shm = partial(Sign, "shm_exhausted", "pytorch")

_GPU = (
    _gpu("Tried to allocate <{requested}|more than 1EB>", *_FIGURES, refine=_caching_allocator),
    _gpu(
        "Allocation was preemptively rejected because it would exceed",
        "Requested size: {requested}",
        topic="pool-limit",
    ),
    _gpu("Error: <CUDA|HIP|XPU> out of memory", weight=Weight.DRIVER),
    _gpu("~<CUDA|HIP|XPU> out of memory!", weight=Weight.DRIVER),
    _gpu("torch.<cuda.|>OutOfMemoryError!", weight=Weight.DRIVER),
    _gpu(
        "failed with OOM on device {device:n} while trying to <allocate|map> {requested}",
        "free: {free:n}, total: {capacity:n}",
    ),
    # backend:cudaMallocAsync
    _gpu(
        "~Allocation on device <{device:n} would exceed allowed memory|$|This error means>",
        "Currently allocated: {allocated}",
        "Requested: {requested}",
        "Device limit: {capacity}",
        "according to CUDA): {free}",
        "memory fraction): {allowed}",
        refine=_async_allocator,
    ),
    _gpu(
        "MPS backend out of memory",
        "MPS allocated: {reserved}",
        "other allocations: {outside}",
        "max allowed: {allowed}",
        "Tried to allocate {requested}",
        backend="mps",
    ),
    _gpu("Error: Invalid buffer size: {requested}", topic="buffer-limit", backend="mps"),
    _gpu("kIOGPUCommandBufferCallbackErrorOutOfMemory", backend="mps", refine=attributed),
    _gpu(
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED at ... CUDACachingAllocator",
        topic="unbuilt-message",
        weight=Weight.DRIVER,
    ),
    *(
        _gpu(wording, topic="no-workspace", weight=Weight.HINT)
        for wording in (
            "Unable to find a valid cuDNN algorithm to run convolution",
            "FIND was unable to find an engine to execute this computation",
        )
    ),
    _gpu("<UR_RESULT|PI>_ERROR_OUT_OF_DEVICE_MEMORY", backend="xpu"),
    _gpu("Could not allocate tensor with {requested}. There is not enough"),
    _gpu(
        "<cuda runtime error (2)|THCudaCheck FAIL ... error=2>: out of memory",
        topic="outside-allocator",
    ),
    _gpu(
        "<CUDA|HIP> <driver |>error: out of memory",
        topic="outside-allocator",
        weight=Weight.DRIVER,
        refine=attributed,
    ),
)

_HOST = (
    _host("<can't allocate|not enough> memory: you tried to allocate {requested}"),
    _host("DefaultCPUAllocator: <can't allocate|not enough> memory"),
    _host("C10 Out of Memory. Trying to allocate {requested}"),
    _host("unable to mmap {requested} from file ... Cannot allocate memory", topic="commit"),
)

_WORKERS = (
    _kill("DataLoader worker (pid {pid:n}) is killed by signal: Killed", topic="worker-killed"),
    # torchrun, and torch.multiprocessing.spawn, which gives a rank where one expects a pid
    _kill("Signal 9 (SIGKILL) received by PID {pid:n}", topic="sigkill"),
    _kill("failed (exitcode: -9) local_rank: {rank:n} (pid: {pid:n})", topic="sigkill"),
    _kill("process {rank:n} terminated with signal SIGKILL", topic="sigkill"),
    Sign(
        "none", "pytorch", "DataLoader worker (pid(s) ... exited unexpectedly", topic="silent-death"
    ),
    _shm("DataLoader worker (pid {pid:n}) is killed by signal: Bus error"),
    _shm("Unexpected bus error encountered in worker"),
    _shm("workers are out of shared memory"),
    _shm("unable to <write to|resize> file /torch_", refine=_in_shared_memory),
    _shm("unable to allocate shared memory(shm)", refine=_in_shared_memory),
)

PARSERS = (*_GPU, *_HOST, *_WORKERS)
