"""PyTorch: its GPU allocators since 0.4, its CPU allocator, and its loader's workers."""

from dataclasses import replace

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


def _in_shared_memory(message: Message, scene: Scene) -> Message | None:
    """The same words are used for files on disk, and for too many open files."""
    line = scene.after.letters[:120]
    is_full = b"nospace" in line or not any(s in line for s in (b"toomany", b"denied", b"nosuch"))
    return message if is_full else None


_GPU = (
    Sign(
        "gpu_oom",
        "pytorch",
        "Tried to allocate <{requested}|more than 1EB>",
        *_FIGURES,
        refine=_caching_allocator,
    ),
    Sign(
        "gpu_oom",
        "pytorch",
        "Allocation was preemptively rejected because it would exceed",
        "Requested size: {requested}",
        topic="pool-limit",
    ),
    Sign("gpu_oom", "pytorch", "Error: <CUDA|HIP|XPU> out of memory", weight=Weight.DRIVER),
    Sign("gpu_oom", "pytorch", "~<CUDA|HIP|XPU> out of memory!", weight=Weight.DRIVER),
    Sign("gpu_oom", "pytorch", "torch.<cuda.|>OutOfMemoryError!", weight=Weight.DRIVER),
    Sign(
        "gpu_oom",
        "pytorch",
        "failed with OOM on device {device:n} while trying to <allocate|map> {requested}",
        "free: {free:n}, total: {capacity:n}",
    ),
    # backend:cudaMallocAsync
    Sign(
        "gpu_oom",
        "pytorch",
        "~Allocation on device <{device:n} would exceed allowed memory|$|This error means>",
        "Currently allocated: {allocated}",
        "Requested: {requested}",
        "Device limit: {capacity}",
        "according to CUDA): {free}",
        "memory fraction): {allowed}",
    ),
    Sign(
        "gpu_oom",
        "pytorch",
        "MPS backend out of memory",
        "MPS allocated: {reserved}",
        "other allocations: {outside}",
        "max allowed: {allowed}",
        "Tried to allocate {requested}",
        backend="mps",
    ),
    Sign("gpu_oom", "pytorch", "Error: Invalid buffer size: {requested}", backend="mps"),
    Sign("gpu_oom", "pytorch", "kIOGPUCommandBufferCallbackErrorOutOfMemory", backend="mps"),
    Sign("gpu_oom", "pytorch", "<UR_RESULT|PI>_ERROR_OUT_OF_DEVICE_MEMORY", backend="xpu"),
    Sign("gpu_oom", "pytorch", "Could not allocate tensor with {requested}. There is not enough"),
    Sign(
        "gpu_oom",
        "pytorch",
        "<cuda runtime error (2)|THCudaCheck FAIL ... error=2>: out of memory",
        topic="outside-allocator",
    ),
    Sign(
        "gpu_oom",
        "pytorch",
        "<CUDA|HIP> <driver |>error: out of memory",
        topic="outside-allocator",
        weight=Weight.DRIVER,
        refine=attributed,
    ),
)

_HOST = (
    Sign(
        "host_oom",
        "pytorch",
        "<can't allocate|not enough> memory: you tried to allocate {requested}",
    ),
    Sign("host_oom", "pytorch", "DefaultCPUAllocator: <can't allocate|not enough> memory"),
    Sign("host_oom", "pytorch", "C10 Out of Memory. Trying to allocate {requested}"),
    Sign(
        "host_oom",
        "pytorch",
        "unable to mmap {requested} from file ... Cannot allocate memory",
        topic="commit",
    ),
)

_WORKERS = (
    Sign(
        "oom_kill",
        "pytorch",
        "DataLoader worker (pid {pid:n}) is killed by signal: Killed",
        topic="worker-killed",
        weight=Weight.LANGUAGE,
    ),
    # torchrun, and torch.multiprocessing.spawn, which gives a rank where one expects a pid
    Sign(
        "oom_kill",
        "pytorch",
        "Signal 9 (SIGKILL) received by PID {pid:n}",
        topic="sigkill",
        weight=Weight.LANGUAGE,
    ),
    Sign(
        "oom_kill",
        "pytorch",
        "failed (exitcode: -9) local_rank: {rank:n} (pid: {pid:n})",
        topic="sigkill",
        weight=Weight.LANGUAGE,
    ),
    Sign(
        "oom_kill",
        "pytorch",
        "process {rank:n} terminated with signal SIGKILL",
        topic="sigkill",
        weight=Weight.LANGUAGE,
    ),
    Sign(
        "none", "pytorch", "DataLoader worker (pid(s) ... exited unexpectedly", topic="silent-death"
    ),
    Sign(
        "shm_exhausted", "pytorch", "DataLoader worker (pid {pid:n}) is killed by signal: Bus error"
    ),
    Sign("shm_exhausted", "pytorch", "Unexpected bus error encountered in worker"),
    Sign("shm_exhausted", "pytorch", "workers are out of shared memory"),
    Sign(
        "shm_exhausted",
        "pytorch",
        "unable to <write to|resize> file /torch_",
        refine=_in_shared_memory,
    ),
    Sign(
        "shm_exhausted",
        "pytorch",
        "unable to allocate shared memory(shm)",
        refine=_in_shared_memory,
    ),
)

PARSERS = (*_GPU, *_HOST, *_WORKERS)
