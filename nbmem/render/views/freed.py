"""`%nbmem free`: what each step returned and what it cost, then what remains."""

from collections.abc import Iterable

from nbmem.model.freed import Freed, FreeStep
from nbmem.model.sizes import MIB, format_size
from nbmem.render.blocks import Block, Card, Heading, Prose, Table
from nbmem.render.views.findings import finding_blocks
from nbmem.render.views.holders import advice, holder_table


def view(freed: Freed) -> Card:
    has_gpu = any(step.gpu for step in freed.steps)
    rows = [
        [
            step.name,
            "~" * step.estimated + _size(step.ram),
            _size(step.gpu) if has_gpu else "",
            format_size(step.cluster) if step.cluster else "",
            _remark(step),
        ]
        for step in freed.steps
        if step.ram is None or max(step.ram, step.gpu or 0, step.cluster) >= MIB or _remark(step)
    ]
    blocks: list[Block] = [_heading(freed)]
    blocks += [Table(["Step", ">RAM", ">GPU", ">Cluster", "Cost"], rows)] if rows else []
    for finding in freed.findings:
        blocks += finding_blocks(finding)
    if freed.remaining:
        blocks += [Heading("Largest holders that remain"), holder_table(freed.remaining)]
        blocks += advice(freed.remaining)
    return Card(
        [*blocks, *map(Prose, freed.notes)],
        "warning" if freed.findings and not freed.unused else "info",
    )


def _heading(freed: Freed) -> Heading:
    if freed.unused:
        return Heading("Not read since later results were made", "nothing was deleted")
    if freed.unused is not None:
        return Heading("Every large variable may still be in use")
    if freed.dry_run:
        ram, gpu = _total(s.ram for s in freed.steps), _total(s.gpu for s in freed.steps)
        forecast = _amounts(ram, gpu, _total(step.cluster for step in freed.steps))
        bound = "an estimated" if any(step.estimated for step in freed.steps) else "at least"
        title = f"Would return {bound} {forecast}" if forecast else "Would release only caches"
        return Heading(title, "dry run: nothing was changed")
    amounts = _amounts(freed.ram, freed.gpu, freed.cluster)
    return Heading(f"Returned {amounts}" if amounts else "There was nothing to return")


def _total(sizes: Iterable[int | None]) -> int:
    return sum(filter(None, sizes))


def _amounts(ram: int, gpu: int, cluster: int) -> str:
    sizes = [(ram, "RAM"), (gpu, "GPU memory"), (cluster, "the cluster's memory")]
    return " and ".join(f"{format_size(size)} of {what}" for size, what in sizes if size >= MIB)


def _size(size: int | None) -> str:
    return "unknown" if size is None else format_size(size) if size >= MIB else "0"


def _remark(step: FreeStep) -> str:
    return "; ".join(filter(None, [step.cost, step.error and f"failed: {step.error}"]))
