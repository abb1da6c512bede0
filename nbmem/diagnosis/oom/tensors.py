"""Finds the patterns by which a notebook's own tensors fill a GPU, and puts the cure first."""

from collections.abc import Iterator
from typing import NamedTuple

from nbmem.diagnosis.oom import steps
from nbmem.diagnosis.oom.all_pairs import reduced_pairs
from nbmem.diagnosis.oom.estimate import estimate_step
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.idle import idle_finding
from nbmem.diagnosis.oom.kept import collected_finding, garbage_finding, kept_finding
from nbmem.diagnosis.oom.moved_data import moved_data_set
from nbmem.diagnosis.retention import indirectly_held
from nbmem.diagnosis.step_memory import StepMemory
from nbmem.model.findings import Finding
from nbmem.model.frameworks import FRAMEWORKS
from nbmem.model.oom import Work

_MOST_PATTERNS = 3
_LARGE_STEP = 0.2  # of the room


class Pattern(NamedTuple):
    is_certain: bool
    """It would fill any allocator, and its remedy is enough."""
    size: float
    finding: Finding


def find_patterns(facts: TensorFacts) -> list[Pattern]:
    """Returns the patterns that have evidence: first those that cure, then by their bytes."""
    work, deficit = facts.work, facts.failure.shortfall or 0
    found = [
        Pattern(True, k.size, kept_finding(k, facts))
        for k in facts.kept
        if facts.is_telling(k.size)
    ]
    found += [
        Pattern(not found, size, indirectly_held(holder, size))
        for holder, size in facts.indirect
        if facts.is_telling(size)
    ]
    requested, left = facts.failure.requested, facts.room - (facts.failure.allocated or 0)
    pairs = reduced_pairs(facts.statement, requested, max(0, left), is_tensor=True)
    if pairs and facts.failure.framework is FRAMEWORKS["pytorch"]:  # its edit calls `torch.cat`
        found.append(Pattern(True, requested or 0, pairs))
    if moved := moved_data_set(facts):
        found.append(Pattern(True, requested or 0, moved))
    if facts.collected:
        found.append(Pattern(True, facts.collected, collected_finding(facts)))
    if facts.is_telling(facts.garbage):
        found.append(Pattern(True, facts.garbage, garbage_finding(facts)))
    if work and work.gathering and facts.is_telling(work.gathering.size):
        found.append(Pattern(True, facts.room, steps.gathered_logits(facts, work.gathering)))
    elif work:
        memory = estimate_step(facts, work)
        if never_fits := steps.never_fits(facts, work, memory):
            return [Pattern(True, facts.room, never_fits)]
        deficit = max(deficit, memory.peak(work.batch.rows if work.batch else 1) - facts.room)
        found += _of_step(facts, work, memory, is_explained=bool(found))
    for idle in facts.idle:
        if facts.is_telling(idle.size):
            # Freeing that is enough changes no result, so it counts for more than its bytes.
            is_enough = idle.size >= deficit
            finding = idle_finding(idle, facts.failure.shortfall, deficit)
            found.append(
                Pattern(is_enough and deficit > 0, idle.size * (1 + 2 * is_enough), finding)
            )
    return sorted(found, key=lambda pattern: pattern[:2], reverse=True)[:_MOST_PATTERNS]


def _of_step(
    facts: TensorFacts, work: Work, memory: StepMemory, is_explained: bool
) -> Iterator[Pattern]:
    batch = work.batch
    if not is_explained and (weights := steps.unfinished_weights(facts, work)):
        yield Pattern(False, (work.weights or facts.released) / 2, weights)
    elif update := steps.optimizer_step(facts, work):
        yield Pattern(True, work.trainable, update)
    elif batch:
        size, need = memory.per_item * batch.rows, memory.peak(batch.rows)
        is_over = memory.largest(facts.room) < batch.rows
        graph = None if batch.data_set and is_over else steps.graph_in_inference(facts, work)
        if work.generation:
            yield Pattern(True, size, steps.kv_cache(facts, work, memory, batch, work.generation))
        elif graph and not is_explained:
            yield Pattern(not is_over, facts.saved, graph)
        if work.generation or ((graph or is_explained) and not is_over):
            return
        if size >= (facts.room - memory.fixed + memory.other) * _LARGE_STEP:
            finding = steps.large_batch(facts, work, memory, batch)
            is_certain = need > facts.room or finding.code == "long-batch"
            yield Pattern(is_certain or bool(graph), min(size, facts.room), finding)
    elif graph := steps.graph_in_inference(facts, work):
        yield Pattern(True, facts.saved, graph)
