"""PyTorch's GPU allocators, in every wording since 0.4."""

from dataclasses import replace

from nbmem.messages.signs import Scene, Sign, Weight
from nbmem.messages.wording import Wording
from nbmem.model.gpus import GpuProcess
from nbmem.model.message import Message

_PROCESS = Wording("Process {pid:n} has {used} memory in use")


def _caching_allocator(message: Message, scene: Scene) -> Message:
    facts = dict(message.facts)
    # Up to 1.3 "cached" left out what was allocated; from 2.1 on "unallocated" does.
    if "allocated" in facts and "cached" in message.extras:
        facts["reserved"] = facts["allocated"] + message.extras["cached"]
    processes = tuple(
        GpuProcess(found.figures["pid"], found.figures.get("used"))
        for found in _PROCESS.find(scene.after)
        if "pid" in found.figures
    )
    backend = next((b for b in ("hip", "xpu") if scene.before.letters.endswith(b.encode())), "cuda")
    return replace(message, facts=facts, processes=processes, backend=backend)


_FIGURES = (
    "GPU {device:n}<;| has a total>",
    # Before 2.1
    "; {capacity} total capacity",
    "; {allocated} already allocated",
    "allocated; {free} free",
    "free; {allowed} allowed",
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

SIGNS = (
    Sign(
        "gpu_oom",
        "pytorch",
        "out of memory. Tried to allocate <{requested}|more than 1EB>",
        *_FIGURES,
        refine=_caching_allocator,
    ),
)
