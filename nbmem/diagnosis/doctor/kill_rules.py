"""Rules about the OOM killer's work."""

from collections.abc import Sequence

from nbmem.model.findings import Finding, Remedy
from nbmem.model.machine import Kills, Machine, Process
from nbmem.model.sizes import GIB, MIB, format_size

_GROUPS_SHOWN = 4
_NEARBY_PIDS = 5000  # each worker's threads take pids too


def recent_oom_kills(machine: Machine) -> Finding | None:
    evidence = []
    if machine.cgroup_kills:
        evidence.append(f"This cgroup has counted {machine.cgroup_kills:,} since it was made.")
    if machine.kills and machine.kills.seconds_ago is not None:
        minutes = machine.kills.seconds_ago / 60
        when = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.0f} h"
        evidence.append(f"The kernel log has {machine.kills.count:,}, the last {when} ago.")
    if not evidence:
        return None
    remedy = Remedy(
        "See whether it was this notebook's kernel, and in which cell.", "%nbmem postmortem"
    )
    title = "The OOM killer has killed processes here"
    return Finding("recent-oom-kills", title, tuple(evidence), (remedy,))


def host_ram_not_gpu(machine: Machine) -> Finding | None:
    if not (kills := machine.kills):
        return None
    groups = _by_name(kills.victims)
    evidence = [_whose_ram(machine, kills), *map(_describe, groups[:_GROUPS_SHOWN])]
    if (unseen := kills.count - sum(map(len, groups[:_GROUPS_SHOWN]))) > 0:
        evidence.append(f"The log has {unseen:,} more kills.")
    remedies = []
    if groups and _look_like_workers(groups[0]):
        each = _footprint(groups[0]) // len(groups[0])
        fewer = "Run fewer at once (`num_workers`, `n_jobs`); each one less makes this much room."
        remedies.append(Remedy(fewer, returns=each))
    if groups:
        evidence += _about_a_small_victim(groups[0][-1], machine)
    if kills.swap_free:
        evidence.append(f"{format_size(kills.swap_free)} of swap was free, and did not save it.")
    remedies.append(Remedy("Find the step that takes the RAM.", "%%memwatch --lines"))
    if not machine.unified:
        evidence.append(
            "No GPU setting changes this. `torch.cuda.set_per_process_memory_fraction` is the way "
            "to share a GPU between jobs, but it does not limit their RAM."
        )
    title = "The RAM ran out" if machine.unified else "RAM ran out, not GPU memory"
    return Finding("host-ram-not-gpu", title, tuple(evidence), tuple(remedies), "error")


def _whose_ram(machine: Machine, kills: Kills) -> str:
    if kills.in_cgroup:
        limit = f" of {format_size(kills.cgroup_limit)}" if kills.cgroup_limit else ""
        return f"A container or job reached its limit{limit}; the machine may have had room."
    if machine.unified:
        return "The OOM killer acts when the board's RAM is full."
    return "The OOM killer acts when the host's RAM is full. It ignores a GPU's own memory."


def _by_name(victims: Sequence[Process]) -> list[list[Process]]:
    groups: dict[str, list[Process]] = {}
    for victim in victims:
        groups.setdefault(victim.name, []).append(victim)
    return sorted(groups.values(), key=_footprint, reverse=True)


def _footprint(group: Sequence[Process]) -> int:
    return sum(victim.anonymous or 0 for victim in group)


def _look_like_workers(group: Sequence[Process]) -> bool:
    pids, sizes = [victim.pid for victim in group], [victim.anonymous or 0 for victim in group]
    is_alike = min(sizes) > max(sizes) / 2
    return len(group) > 1 and is_alike and max(pids) - min(pids) < _NEARBY_PIDS


def _describe(group: Sequence[Process]) -> str:
    first, total = group[0], _footprint(group)
    if len(group) == 1:
        held = "" if first.anonymous is None else f", with {format_size(total)} of its own in RAM"
        return f"It killed `{first.name}` (pid {first.pid}){held}."
    text = f"It killed {len(group):,} `{first.name}` processes"
    if not _look_like_workers(group):
        return text + (f", {format_size(total)} in all." if total else ".")
    return (
        f"{text} of {format_size(total // len(group))} each, {format_size(total)} in all. With "
        "nearby pids and like sizes, they look like workers of one job."
    )


def _about_a_small_victim(victim: Process, machine: Machine) -> list[str]:
    evidence = []
    if victim.swapped and victim.swapped > 64 * MIB:
        evidence.append(f"The task table shows {format_size(victim.swapped)} more in swap.")
    is_cgroup = machine.kills is not None and machine.kills.in_cgroup
    if victim.anonymous is not None and victim.anonymous < GIB // 4 and not is_cgroup:
        where = "On this board" if machine.unified else "On a Jetson or a GB10"
        evidence.append(
            "A small `anon-rss` does not clear the victim: it leaves out swap, shared memory and "
            f"what a driver holds for it. {where}, CPU and GPU share the RAM, and GPU "
            "allocations are outside that figure and cannot be swapped."
        )
    return evidence
