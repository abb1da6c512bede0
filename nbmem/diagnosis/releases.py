"""Remedies that release given holders, and nothing else."""

from collections.abc import Sequence

from nbmem.model.findings import Remedy
from nbmem.model.holders import Holder


def release_remedies(holders: Sequence[Holder]) -> list[Remedy]:
    """Returns one for each variable, one for all that IPython keeps, and one for figures."""
    remedies = [
        Remedy(
            f"Delete `{holder.name}` once you are done with it.",
            f"%nbmem free {holder.name}",
            holder.frees or None,
            targets=(holder.target,),
        )
        for holder in holders
        if holder.kind == "variable" and holder.name.isidentifier()
    ]
    if hidden := [holder for holder in holders if holder.kind in ("output", "traceback")]:
        cost = "large cached outputs and the last error's locals go"
        remedies.append(release_hidden(hidden, sum(holder.frees for holder in hidden), cost))
    if figures := [holder for holder in holders if holder.kind == "figure"]:
        remedies.append(close_figures(figures[0]))
    return remedies


def release_hidden(hidden: Sequence[Holder], returns: int, cost: str | None = None) -> Remedy:
    targets = tuple(holder.target for holder in hidden)
    text = "Release what IPython keeps."
    return Remedy(text, returns=returns or None, cost=cost, action="free", targets=targets)


def close_figures(figure: Holder) -> Remedy:
    return Remedy("Close pyplot's figures.", action="free --figures", targets=(figure.target,))
