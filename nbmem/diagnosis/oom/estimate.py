"""What the failed step would have needed, from the part of it that ran."""

from dataclasses import replace

from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.step_memory import StepMemory
from nbmem.model.oom import Layers, Work

# Bytes for each logit. A loss has them, their log-softmax and a gradient in float32 at once.
_LOGITS_IN_TRAINING, _LOGITS_WITH_A_LOSS = 12, 9
# What is saved, in times the layers' outputs: ResNet-50 1.9, BERT 1.7, a ReLU network 1.
_SAVED_WITH_NORMS, _SAVED_WITHOUT = 2.0, 1.2


def estimate_step(facts: TensorFacts, work: Work) -> StepMemory:
    failure, optimizer = facts.failure, None if work.is_inference else work.optimizer
    is_training = optimizer is not None or (work.stage == "backward" and not work.is_inference)
    rows = work.batch.rows if work.batch else 1
    own = facts.activations + (work.batch.held if work.batch and not work.batch.data_set else 0)
    curable = sum(kept.size for kept in facts.kept if facts.is_telling(kept.size)) + facts.garbage
    curable += facts.collected + sum(idle.size for idle in facts.idle if idle.sort == "error")
    weights = work.weights if is_training else max(work.weights, work.present)
    memory = StepMemory(
        weights=weights,
        gradients=work.trainable
        * (is_training or (not work.is_inference and work.stage == "forward")),
        state=work.trainable * (optimizer.copies or 0) if optimizer else 0,
        other=max(0, (failure.allocated or 0) - own - work.present - curable),
        casts=work.weights / 2 * (work.is_mixed and not work.is_inference),
        update=work.trainable * _updates_at_once(work) if optimizer else 0,
    )
    if work.stage in ("building", "moving"):
        return replace(memory, other=0 if work.stage == "building" else memory.other)
    if work.layers and work.is_inference:
        passing = _without_graph(work, work.layers) + _hidden_states(facts, work, work.layers)
        memory = replace(memory, passing=passing)
    elif work.layers:
        memory = _with_graph(memory, facts, work, work.layers, rows)
    if work.stage == "step" or (work.is_inference and facts.is_telling(facts.saved)):
        return memory
    # It needed at least what it had when it failed.
    at_failure = (own + (failure.requested or 0) - memory.casts) / rows
    if work.generation:
        at_failure -= work.generation.sequences * work.generation.prompt * work.cache_for_a_token
    return replace(memory, passing=max(memory.passing, at_failure - memory.saved))


def checkpointed(memory: StepMemory, work: Work, layers: Layers) -> StepMemory:
    """Each block keeps only its input, and one block at a time is run again."""
    if work.family == "sequential":
        return replace(memory, saved=memory.saved * 2 / segments(layers))
    inputs = layers.blocks * layers.block_input * (2 if work.is_half else 4)
    again = memory.saved / max(1, layers.blocks) + 2 * layers.widest * _bytes_each(work)
    return replace(memory, saved=inputs, passing=max(memory.passing, again))


def segments(layers: Layers) -> int:
    return max(2, round(layers.blocks**0.5))


def _updates_at_once(work: Work) -> bool:
    """PyTorch's optimizers do so on a GPU by default. Trainer asks for the fused one."""
    optimizer = work.optimizer
    return bool(optimizer and optimizer.is_foreach and optimizer.copies)


def _bytes_each(work: Work) -> int:
    return 2 if work.is_half or work.is_mixed else 4


def _with_graph(
    memory: StepMemory, facts: TensorFacts, work: Work, layers: Layers, rows: int
) -> StepMemory:
    size = _bytes_each(work)
    usual = layers.total * size * (_SAVED_WITH_NORMS if layers.has_norms else _SAVED_WITHOUT)
    passing = max(2 * layers.widest * size, layers.logits * _LOGITS_IN_TRAINING)
    if work.checkpointing == "on":
        return checkpointed(replace(memory, saved=usual, passing=passing), work, layers)
    # The request that failed was about to be saved too, unless it was for the logits.
    is_in_body = work.stage == "forward" and layers.reached < layers.total
    so_far = layers.saved + (facts.failure.requested or 0) * is_in_body
    measured = so_far / rows * layers.total / layers.reached
    if layers.reached < layers.total / 4 or work.stage != "forward" or not layers.saved:
        measured = max(measured, usual * 0.9)  # too little has run, or some has been released
    return replace(memory, saved=measured, passing=passing)


def _without_graph(work: Work, layers: Layers) -> float:
    """A layer has its input and its output, and in a transformer the stream that goes past it."""
    size = _bytes_each(work)
    layer = (2 * layers.widest + 3 * layers.block_input * (work.family == "transformers")) * size
    if generation := work.generation:
        return generation.sequences * (layer + layers.widest * size)
    length = (work.batch and work.batch.length) or 0
    cache = length * work.cache_for_a_token if layers.logits else 0
    return cache + max(layer, layers.logits * _LOGITS_WITH_A_LOSS)


def _hidden_states(facts: TensorFacts, work: Work, layers: Layers) -> float:
    if "output_hidden_states=True" not in facts.statement.text:
        return 0
    turns = 2 if facts.statement.loop_start else 1  # the last turn's are still there
    return turns * (layers.blocks + 1) * layers.block_input * _bytes_each(work)
