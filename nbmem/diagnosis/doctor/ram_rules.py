"""Rules about a machine's RAM, swap, shared memory and address space."""

import re

from nbmem.model.findings import Finding, Remedy
from nbmem.model.machine import Machine, Process, Slab
from nbmem.model.sizes import GIB, MIB, format_size

_PAGE = 4096
_DRIVER_SLAB = re.compile(r"nvidia|^nv_|^uvm|nvgpu|nvmap|amdgpu|^ttm|^kfd|i915|^drm", re.IGNORECASE)
_PAGE_DESCRIPTORS = re.compile(r"pte|page")
_RECLAIMABLE_SLAB = re.compile(r"inode|dentry|buffer_head|radix_tree_node")
_DOCKERS_SHM = 64 * MIB
_THRASHING = 2 * MIB  # a second, read back from swap


def driver_holds_memory(machine: Machine) -> Finding | None:
    evidence = [*_telling_slabs(machine.slabs)]
    if memory := machine.memory:
        notable = max(GIB // 2, memory.total // 10)
        if (lost := unexplained(machine)) > notable:
            evidence.append(
                f"{format_size(lost)} of {format_size(memory.total)} is in use, yet in none of the "
                "OS's counters. A driver that takes whole pages looks like that; so does a "
                "hypervisor's balloon."
            )
        if (memory.slab_unreclaimable or 0) > notable:
            size = format_size(memory.slab_unreclaimable)
            evidence.append(f"The OS's own objects take {size} that it cannot reclaim.")
    if not evidence:
        return None
    evidence.append("No process holds it, so neither gc nor restarting a kernel will return it.")
    remedies = [
        Remedy(
            "If it stays once every GPU job has ended, reload the driver or reboot; then update "
            "the driver.",
            cost="needs root, and ends all GPU work",
        )
    ]
    if not machine.slabs:
        remedies.insert(
            0, Remedy("Look for the owner.", "sudo cat /proc/slabinfo | nbmem explain -")
        )
    title = "A driver or the OS holds RAM that no process owns"
    return Finding("driver-holds-memory", title, tuple(evidence), tuple(remedies))


def unexplained(machine: Machine) -> int:
    """The unaccounted RAM, less that with a known owner."""
    lost = machine.memory.unaccounted if machine.memory else None
    if lost is None or (machine.unified and machine.unified.gpu_used is None):
        return 0
    return max(0, lost - sum(size for _, size in known_owners(machine)))


def known_owners(machine: Machine) -> list[tuple[str, int]]:
    """Who holds RAM outside meminfo's counters."""
    gpu = machine.unified.gpu_used if machine.unified else None
    return [*([("GPU allocations", gpu)] if gpu else []), *machine.other_caches]


def _telling_slabs(slabs: tuple[Slab, ...]) -> list[str]:
    evidence = []
    for slab in slabs:
        if not _DRIVER_SLAB.search(slab.name):
            continue
        if _PAGE_DESCRIPTORS.search(slab.name) and slab.objects * _PAGE >= 2 * GIB:
            evidence.append(
                f"The driver's `{slab.name}` has {slab.objects / 1e6:.1f} million objects. If each "
                f"stands for one page, which is an inference, it holds "
                f"{format_size(slab.objects * _PAGE)}."
            )
        elif slab.size >= GIB:
            evidence.append(f"The driver's `{slab.name}` takes {format_size(slab.size)}.")
    if evidence:
        total = format_size(sum(slab.size for slab in slabs))
        evidence.append(f"All the slab caches together take {total}.")
    return evidence


def page_cache_is_free(machine: Machine) -> Finding | None:
    evidence = []
    memory = machine.memory
    if memory and memory.free is not None and memory.room is not None:
        reclaimable = memory.room - memory.free
        if memory.free < memory.total * 0.15 and reclaimable > memory.total * 0.2:
            evidence.append(
                f"Only {format_size(memory.free)} is called free, but {format_size(memory.room)} "
                f"of {format_size(memory.total)} is available."
            )
    caches = [slab for slab in machine.slabs if _RECLAIMABLE_SLAB.search(slab.name)]
    size, total = (sum(slab.size for slab in slabs) for slabs in (caches, machine.slabs))
    # Live, the slabs matter only once memory looks short.
    if size >= max(GIB // 2, total // 3) and (evidence or not machine.is_live):
        largest = max(caches, key=lambda slab: slab.size)
        evidence.append(
            f"Of {format_size(total)} in slab caches, {format_size(size)} is reclaimable file "
            f"data; `{largest.name}` alone is {format_size(largest.size)}."
        )
    if not evidence:
        return None
    evidence.append("The OS gives page cache back when a program asks. Dropping it gains nothing.")
    return Finding("page-cache-is-free", "Cache is not lost memory", tuple(evidence), (), "info")


def virtual_size(machine: Machine) -> Finding | None:
    """Explains a large virtual size, which is harmless unless address space is limited."""
    victims = machine.kills.victims if machine.kills else ()
    inflated = [process for process in (*machine.processes, *victims) if _is_inflated(process)]
    if not inflated and not machine.has_opencl:
        return None
    figures = (
        "CUDA and OpenCL reserve addresses by the tens of GiB at their first call, with no memory "
        "behind them."
    )
    if process := max(inflated, key=lambda process: process.virtual or 0, default=None):
        figures = (
            f"`{process.name}` has a virtual size (`total-vm`, VIRT) of "
            f"{format_size(process.virtual)}, and {format_size(process.resident)} in RAM. {figures}"
        )
    if machine.address_limit:
        why = f"But `ulimit -v` allows {format_size(machine.address_limit)}, and counts them."
        remedy = Remedy("Start Jupyter with `ulimit -v unlimited`, and limit RAM with a cgroup.")
    elif machine.strict_overcommit:
        why = "But with `vm.overcommit_memory=2`, writable reservations count as if they were used."
        remedy = Remedy("Set `vm.overcommit_memory=0`.", cost="needs root")
    else:
        context = "What a context really takes, a few hundred MiB, is a fixed cost and not a leak."
        title = "Virtual size is not memory in use"
        return Finding("virtual-size-is-harmless", title, (figures, context), (), "info")
    title = "Virtual size counts on this machine"
    return Finding("virtual-size-matters", title, (figures, why), (remedy,))


def _is_inflated(process: Process) -> bool:
    if process.virtual is None or process.resident is None:
        return False
    real = process.resident + (process.swapped or 0)
    return process.virtual > max(3 * real, real + 4 * GIB)


def shm_remedies(size_now: int = 0) -> tuple[Remedy, ...]:
    gibibytes = max(8, 2 * size_now // GIB)
    return (
        Remedy(f"In Docker, start the container with `--shm-size={gibibytes}g`, or `--ipc=host`."),
        Remedy("In Kubernetes, mount an `emptyDir` with `medium: Memory` at `/dev/shm`."),
        Remedy("Or load in the main process, with `num_workers=0`.", cost="slower loading"),
    )


def small_shm(machine: Machine) -> Finding | None:
    if not (shm := machine.shm):
        return None
    if shm.size <= 2 * _DOCKERS_SHM:
        title, remedies = f"`/dev/shm` has only {format_size(shm.size)}", shm_remedies()
    elif shm.size - shm.used <= _DOCKERS_SHM:
        title = f"`/dev/shm` has {format_size(shm.size - shm.used)} left of {format_size(shm.size)}"
        remedies = (
            Remedy("Look for files that dead jobs left.", "!ls -lSh /dev/shm"),
            *shm_remedies(shm.size)[:2],
        )
    else:
        return None
    evidence = (
        "A loader's workers pass every batch through it, two each at a time, and die of a bus "
        "error when it is full. One batch of 64 images at 224 × 224 is 37 MiB."
    )
    return Finding("small-shm", title, (evidence,), remedies)


def swapping(machine: Machine) -> Finding | None:
    """Warns when swap is being read back. Swap that is merely in use does no harm."""
    paging = machine.paging
    if not paging:
        return None
    # A slow disk gives little back, but pages go both ways and everyone waits.
    is_pressed = (paging.stalled or 0) >= 10 or paging.swapped_out >= _THRASHING // 8
    if paging.swapped_in < (_THRASHING // 8 if is_pressed else _THRASHING):
        return None
    evidence = [
        f"Each second {format_size(paging.swapped_in)} is read back from swap, and "
        f"{format_size(paging.swapped_out)} written to it."
    ]
    if paging.stalled:
        evidence.append(f"All work waited for memory {paging.stalled:.0f}% of the last 10 s.")
    remedy = Remedy("More is in use than fits in RAM. See what this kernel can drop.", "%nbmem top")
    return Finding("swapping", "The machine is thrashing", tuple(evidence), (remedy,))
