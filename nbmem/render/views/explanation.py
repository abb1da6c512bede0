"""The card under an out-of-memory error: the event, the figures, the cause, the remedies."""

from dataclasses import replace

from nbmem.model.explanation import Explanation
from nbmem.render.blocks import Bar, Block, Card, Heading, Prose
from nbmem.render.views.findings import finding_blocks


def view(explanation: Explanation) -> Card:
    if explanation.repeats:
        return _briefly(explanation)
    blocks: list[Block] = [Heading(explanation.title), *map(Prose, explanation.figures)]
    blocks += [Bar(division.title, division.slices) for division in explanation.divisions]
    for finding in explanation.findings:
        blocks += finding_blocks(finding)
    return Card(blocks, "info" if explanation.kind in ("snapshot", "none") else "error")


def _briefly(explanation: Explanation) -> Card:
    """What to do, without the evidence that the last card gave."""
    aside = "again; `%nbmem explain` shows it in full"
    blocks: list[Block] = [Heading(explanation.title, aside)]
    with_remedies = [finding for finding in explanation.findings if finding.remedies]
    for finding in with_remedies or explanation.findings[:1]:
        blocks += finding_blocks(replace(finding, evidence=(), remedies=finding.remedies[:1]))
    return Card(blocks, "error")
