"""The card under an out-of-memory error: the event, the figures, the cause, the remedies."""

from nbmem.model.explanation import Explanation
from nbmem.render.blocks import Bar, Block, Card, Heading, Prose
from nbmem.render.views.findings import finding_blocks


def view(explanation: Explanation) -> Card:
    blocks: list[Block] = [Heading(explanation.title), *map(Prose, explanation.figures)]
    blocks += [Bar(division.title, division.slices) for division in explanation.divisions]
    for finding in explanation.findings:
        blocks += finding_blocks(finding)
    return Card(blocks, "info" if explanation.kind in ("snapshot", "none") else "error")
