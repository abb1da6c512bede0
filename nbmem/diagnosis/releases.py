"""Remedies that release given holders, and nothing else."""

from collections.abc import Sequence

from nbmem.model.findings import Remedy, Target
from nbmem.model.holders import Holder


def release_remedies(holders: Sequence[Holder]) -> list[Remedy]:
    """Returns holders' own, one for each variable, one for what IPython keeps, one for figures."""
    remedies = own_remedies(holders)
    remedies += [
        Remedy(
            f"Delete `{holder.name}` once you are done with it.",
            f"%nbmem free {holder.name}",
            holder.frees or None,
            targets=(holder.target,),
        )
        for holder in holders
        if holder.kind == "variable" and holder.name.isidentifier()
        if holder.workers * 2 <= holder.ram
    ]
    remedies += [
        Remedy(
            f"Delete {holder.label} once you are done with them.",
            f"%nbmem free {' '.join(holder.candidates)}",
            holder.ram,
            targets=tuple(Target("variable", name) for name in holder.candidates),
        )
        for holder in holders
        if holder.candidates
    ]
    if hidden := [holder for holder in holders if holder.kind in ("output", "traceback")]:
        cost = "large cached outputs and the last error's locals go"
        remedies.append(release_hidden(hidden, sum(holder.frees for holder in hidden), cost))
    if figures := [holder for holder in holders if holder.kind == "figure"]:
        remedies.append(close_figures(figures[0]))
    return remedies


def own_remedies(holders: Sequence[Holder]) -> list[Remedy]:
    remedies = (holder.remedy for holder in holders if holder.remedy)
    return list({remedy.code or remedy.text: remedy for remedy in remedies}.values())


def release_hidden(hidden: Sequence[Holder], returns: int, cost: str | None = None) -> Remedy:
    targets = tuple(holder.target for holder in hidden)
    text = "Release what IPython keeps."
    return Remedy(text, returns=returns or None, cost=cost, action="free", targets=targets)


def close_figures(figure: Holder) -> Remedy:
    return Remedy("Close pyplot's figures.", action="free --figures", targets=(figure.target,))
