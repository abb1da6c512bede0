"""A step that does not fit: its weights, its batch, its optimizer, or its cache."""

from dataclasses import replace

from nbmem.diagnosis.oom import placement, rewrites
from nbmem.diagnosis.oom.batch_edits import TRAINER_ARGUMENTS
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.levers import without_foreach
from nbmem.diagnosis.oom.plans import Planner, larger_gpu, promise
from nbmem.diagnosis.oom.setup import Setup
from nbmem.diagnosis.step_memory import StepMemory
from nbmem.model.findings import Finding, Remedy
from nbmem.model.holders import as_label
from nbmem.model.oom import Batch, Gathering, Generation, Work
from nbmem.model.sizes import format_size

_MANY_STEPS = 3


def never_fits(facts: TensorFacts, work: Work, memory: StepMemory) -> Finding | None:
    failure, needed = facts.failure, round(memory.fixed - memory.other)
    card = min(failure.whole - (failure.outside or 0), facts.room + failure.rest)
    if needed <= card or (failure.allowed and needed <= failure.whole):
        return None
    parts = [f"weights {format_size(work.weights)}"]
    parts += [f"gradients {format_size(round(memory.gradients))}"] if memory.gradients else []
    if work.optimizer and memory.state:
        parts.append(f"{work.optimizer.kind}'s state {format_size(round(memory.state))}")
    evidence = [
        f"It needs {format_size(needed)} before any batch ({' + '.join(parts)}), and the GPU has "
        f"{format_size(card)} for tensors. Neither freeing nor a smaller batch can help."
    ]
    if not work.is_half:
        evidence.append(f"In half precision it would need {format_size(needed // 2)}.")
    if work.stage in ("building", "moving"):
        remedies = placement.smaller_weights(facts, work, needed)
    else:
        remedies = Planner(facts, work, memory).remedies()
    subject = as_label(work.name) if work.name else "This model"
    verb = "be trained" if memory.gradients else "fit"
    title = f"{subject} can never {verb} on this GPU as it is"
    if work.stage == "building":
        kind = "in half precision" if work.is_half else "in `float32`"
        title = f"The weights being built take about {format_size(needed)} {kind}"
    return Finding("model-too-large", title, tuple(evidence), remedies, "error")


def unfinished_weights(facts: TensorFacts, work: Work) -> Finding | None:
    """They would fit an empty GPU, or their whole size is not known."""
    so_far = facts.released + (facts.failure.requested or 0)
    size = work.weights or so_far
    if work.stage not in ("building", "moving") or not facts.is_telling(size):
        return None
    title = f"The model's weights take {format_size(size)}{'' if work.weights else ' or more'}"
    evidence = f"That does not fit beside what else is on the GPU, of {format_size(facts.room)}."
    remedies = placement.smaller_weights(facts, work, size)
    return Finding("weights-do-not-fit", title, (evidence,), remedies, "error")


def optimizer_step(facts: TensorFacts, work: Work) -> Finding | None:
    optimizer = work.optimizer
    if work.stage != "step" or not optimizer or not optimizer.is_foreach:
        return None
    changed = without_foreach(Setup.of(facts.setup), optimizer)
    text, cost = "Update one parameter at a time.", "slower, with the same results"
    remedy = rewrites.draft(text, changed.edits if changed else (), work.trainable, cost)
    evidence = (
        f"{optimizer.kind} updates all parameters at once, through a temporary copy of each: "
        f"{format_size(work.trainable)} on top of the weights, gradients and state."
    )
    title = "The optimizer's step is the peak"
    return Finding("optimizer-step", title, (evidence,), (remedy,), "error")


def graph_in_inference(facts: TensorFacts, work: Work) -> Finding | None:
    if not work.is_inference or not facts.is_telling(facts.saved):
        return None
    code = rewrites.without_gradients(facts.statement.text)
    text = "Run it under `torch.no_grad()`."
    remedy = rewrites.edit(text, facts.statement.text, code, facts.saved)
    evidence = (
        f"{as_label(work.name) if work.name else 'The model'} had saved {format_size(facts.saved)} "
        "of activations for a backward pass that this code never runs. `eval()` does not stop that."
    )
    title = "Inference is building a graph"
    return Finding("inference-with-grad", title, (evidence,), (remedy,), "error")


def large_batch(facts: TensorFacts, work: Work, memory: StepMemory, batch: Batch) -> Finding:
    need = memory.peak(batch.rows)
    evidence = [
        f"The step needs about {format_size(need)} of the {format_size(facts.room)} there is: "
        f"{format_size(round(memory.fixed))} in any case, and "
        f"{format_size(round(memory.per_item))} for each item."
    ]
    remedies = Planner(facts, work, memory).remedies()
    if batch.data_set:
        code, title = (
            "whole-data-set",
            f"All of {as_label(batch.data_set)} goes through the model at once",
        )
        rows = f"Its first dimension, {batch.rows:,}, is the batch, whatever is set elsewhere."
        evidence.insert(0, rows)
    elif batch.length and work.steps_passed >= _MANY_STEPS:
        code = "long-batch"
        title = f"This batch is longer than those that passed: its length is {batch.length:,}"
        evidence.insert(
            0, f"{work.steps_passed:,} steps had passed. A later batch may be longer still."
        )
        if need <= facts.room and (expandable := placement.expandable_segments(facts)):
            remedies = (expandable, *remedies)
    elif batch.rows > 1 and memory.largest(facts.room) >= 1:
        code, title = "batch-too-large", f"A batch of {batch.rows:,} is too large"
    else:
        code = "activations-too-large"
        title = "The activations do not fit, even for a batch of 1"
    spare = placement.on_spare_gpu(facts, need - round(memory.other))
    return Finding(code, title, tuple(evidence), (*remedies, *spare), "error")


def kv_cache(
    facts: TensorFacts, work: Work, memory: StepMemory, batch: Batch, generation: Generation
) -> Finding:
    # Each step copies a layer's cache into a larger block, which leaves gaps.
    for_a_token = generation.sequences * work.cache_for_a_token
    at_end = for_a_token * generation.length
    per_item = max(at_end * 1.15, for_a_token * generation.prompt + memory.passing)
    memory = replace(memory, passing=per_item)
    whole = at_end * batch.rows
    remedies = [*Planner(facts, replace(work, layers=None), memory).remedies()]
    setup = Setup.of([facts.statement.text])
    options: list[tuple[str, str, dict[str, object], float]] = []
    copies = 2 if generation.sequences > 1 else 1  # beam search reorders the cache at each step
    if whole * copies * 1.2 < facts.free_ram:
        offloaded: dict[str, object] = {"cache_implementation": '"offloaded"'}
        options.append(
            ("Keep the cache in RAM.", "slower, with the same results", offloaded, whole)
        )
    tokens = int((facts.room - memory.fixed) * 0.7 / for_a_token / batch.rows) - generation.prompt
    if 0 < tokens < generation.length - generation.prompt:
        saving = (generation.length - generation.prompt - tokens) * for_a_token * batch.rows
        text = f"Generate at most {tokens:,} new tokens."
        options.append((text, "changes the results", {"max_new_tokens": tokens}, saving))
    for text, cost, keywords, saved in options:
        if changed := setup.with_keywords("generate", **keywords):
            remedy = rewrites.draft(text, changed.edits, promise(facts, saved), cost)
            is_batch_enough = memory.largest(facts.room) >= 1
            remedies.insert(len(remedies) if is_batch_enough else 0, remedy)
    evidence = (
        f"It keeps {format_size(work.cache_for_a_token)} for each token, of "
        f"{batch.rows * generation.sequences:,} sequences of up to {generation.length:,} tokens."
    )
    title = f"`generate` needs {format_size(whole)} for its KV cache"
    if whole < memory.passing * batch.rows / 2:
        title = (
            f"`generate` cannot read {batch.rows:,} prompts of {generation.prompt:,} tokens at once"
        )
    return Finding("kv-cache", title, (evidence,), tuple(remedies), "error")


def gathered_logits(facts: TensorFacts, gathering: Gathering) -> Finding:
    for_a_row = gathering.size // max(1, gathering.rows)
    whole, setup = for_a_row * max(gathering.rows, gathering.all_rows or 0), Setup.of(facts.setup)
    reduce = (
        "lambda logits, labels: (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)"
    )
    reduced = setup.with_keywords(r"\w*Trainer", preprocess_logits_for_metrics=reduce)
    cost = "`compute_metrics` gets ids, not logits" + ": drop its `argmax`" * gathering.has_argmax
    text = "Keep only the predicted ids."
    remedies = [rewrites.draft(text, reduced.edits if reduced else (), gathering.size, cost)]
    # Joining the parts takes twice their size.
    if gathering.all_rows and whole * 2.2 < facts.free_ram:
        steps = max(1, gathering.rows // gathering.rows_in_a_batch // 4)
        moved = setup.with_keywords(TRAINER_ARGUMENTS, eval_accumulation_steps=steps)
        text, cost = (
            f"Move them to RAM every {steps} steps.",
            f"takes {format_size(whole * 2)} of RAM",
        )
        remedy = rewrites.draft(text, moved.edits if moved else (), gathering.size * 3 // 4, cost)
        remedies.insert(0 if gathering.has_argmax or whole * 8 < facts.free_ram else 1, remedy)
    evidence = (
        f"Trainer keeps every prediction on the GPU until the end, and copies them at each step: "
        f"{format_size(gathering.size)} after {gathering.rows:,} rows. A smaller batch cannot help."
    )
    title = f"Evaluation gathers {format_size(whole)} of logits"
    return Finding("logits-gathered", title, (evidence,), tuple(remedies), "error")


def last_resort(facts: TensorFacts) -> Remedy:
    failure = facts.failure
    return larger_gpu(facts, (failure.allocated or 0) + (failure.requested or 0))
