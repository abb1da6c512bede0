"""The patterns by which a notebook's own tensors fill a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbmem.diagnosis.gpu_causes.ranking import GpuFailure
from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.idle import idle_finding
from nbmem.model.findings import Finding, Remedy
from nbmem.model.holders import as_label
from nbmem.model.oom import Batch, Idle, Kept, Optimizer, Statement, Work
from nbmem.model.sizes import format_size

# A pattern must account for this share of the live tensors, or a quarter of that and the shortfall.
_TELLING = 0.1
_MOST_PATTERNS = 3
# The backward pass and the allocator's gaps need room that the failure does not show.
_BATCH_MARGIN = 0.6
# Larger chunks are no faster, and layers that were not reached may be wider.
_LARGEST_CHUNK = 8192


@dataclass(frozen=True)
class TensorFacts:
    failure: GpuFailure
    statement: Statement
    work: Work | None
    kept: Sequence[Kept]
    idle: Sequence[Idle]
    graphs: int
    """The autograd graphs that the failing cell's variables and frames keep."""
    locals: int
    """Other tensors that only its frames keep."""
    unseen: int
    """What was allocated at the failure, and was not found afterwards."""
    gradients_and_state: int

    @property
    def activations(self) -> int:
        """Returns the bytes of the failing step's activations and temporaries."""
        temporaries = 0 if self.statement.has_comprehension else self._released
        return self._own_graphs + self.locals + temporaries

    @property
    def saved(self) -> int:
        """What the failing step keeps only for a backward pass."""
        were_graphs = self.statement.has_comprehension and self.work and self.work.builds_graph
        return self._own_graphs + (self._released if were_graphs else 0)

    @property
    def _own_graphs(self) -> int:
        kept = max(
            (item.size for item in self.kept if item.members in ("graphs", "sum")), default=0
        )
        return max(0, self.graphs - kept)

    @property
    def _released(self) -> int:
        return self.unseen - sum(part.size for part in self.idle if part.sort == "error")

    @property
    def room(self) -> int:
        """What tensors could take in all, with the context and other processes as they are."""
        failure = self.failure
        on_card = failure.whole if failure.free is None else failure.free + failure.pooled
        return min(on_card, failure.allowed or on_card)

    def is_telling(self, size: int) -> bool:
        least = (self.failure.allocated or 0) * _TELLING
        return size > 0 and size >= max(least / 4, min(least, self.failure.shortfall or least))


def find_patterns(facts: TensorFacts) -> list[Finding]:
    """Returns the patterns that have evidence, ordered by the bytes their remedies free."""
    if never_fits := _model_too_large(facts):
        return [never_fits]
    found = [_kept(kept, facts) for kept in facts.kept if facts.is_telling(kept.size)]
    found += [
        idle_finding(i, facts.failure.shortfall) for i in facts.idle if facts.is_telling(i.size)
    ]
    if work := facts.work:
        step = _whole_data_set(facts, work) or _inference(facts, work) or _batch(facts, work)
        found += filter(None, [step, _optimizer_step(facts, work)])
    found.sort(key=lambda finding: finding.remedies[0].returns or 0, reverse=True)
    return found[:_MOST_PATTERNS]


def _kept(kept: Kept, facts: TensorFacts) -> Finding:
    name, size = as_label(kept.name), format_size(kept.size)
    if kept.members in ("tensors", "models"):
        code = kept.filled_by and rewrites.with_call_on_stored_value(kept.filled_by, ".cpu()")
        text = "Move each to the CPU as you store it."
        remedy = rewrites.edit(text, kept.filled_by, code, kept.size, "takes RAM instead")
        title = f"{name} keeps {kept.count:,} {kept.members} on the GPU: {size}"
        evidence = "It gains one on each turn of the loop."
        return Finding("results-kept", title, (evidence,), (remedy, *_emptied(kept)), "error")
    call = ".item()" if kept.is_scalar else ".detach().cpu()"
    code = kept.filled_by and rewrites.with_call_on_stored_value(kept.filled_by, call)
    what = "the number" if kept.is_scalar else "the values"
    text = f"Keep {what} without the graph, with `{call}`."
    remedy = rewrites.edit(text, kept.filled_by, code, kept.size)
    evidence = (
        f"Each of its {kept.count:,} {'terms' if kept.members == 'sum' else 'tensors'} still has "
        "the activations that were saved for a backward pass."
    )
    title = f"{name} keeps autograd graphs that hold {size}"
    remedies = [remedy, *_emptied(kept)]
    if facts.work and facts.work.is_inference:
        code = rewrites.without_gradients(facts.statement.text)
        text = "Or, as this code never calls `backward`, build no graph."
        remedies.append(rewrites.edit(text, facts.statement.text, code, kept.size))
    return Finding("graphs-kept", title, (evidence,), tuple(remedies), "error")


def _emptied(kept: Kept) -> list[Remedy]:
    if kept.is_local:  # it goes with the error
        return []
    if kept.members == "sum":
        code = f"{kept.name} = {kept.name}.item()"
        return [Remedy("Then detach the sum so far.", code, follows=True)]
    text = f"Then empty `{kept.name}`."
    return [Remedy(text, f"{kept.name}.clear()", cost="its items are lost", follows=True)]


def _model_too_large(facts: TensorFacts) -> Finding | None:
    work, failure = facts.work, facts.failure
    if work is None:
        return None
    card = min(failure.whole - (failure.outside or 0), facts.room + failure.rest)
    optimizer = None if work.is_inference else work.optimizer
    is_training = optimizer is not None or work.stage == "backward"
    gradients = work.trainable * is_training
    state = work.trainable * (optimizer.copies or 0) if optimizer else 0
    needed = work.weights + gradients + state
    if needed <= card or (failure.allowed and needed <= failure.whole):
        return None
    parts = [f"weights {format_size(work.weights)}"]
    parts += [f"gradients {format_size(gradients)}"] if gradients else []
    parts += [f"{optimizer.kind}'s state {format_size(state)}"] if optimizer and state else []
    evidence = [
        f"It needs {format_size(needed)} before any batch ({' + '.join(parts)}), and the GPU has "
        f"{format_size(card)} for tensors. Neither freeing nor a smaller batch can help."
    ]
    remedies = []
    if not work.is_half and needed // 2 < card:
        remedies.append(_half_precision(facts.statement, work, needed))
    elif not work.is_half:
        evidence.append(f"Even in half precision it would need {format_size(needed // 2)}.")
    if optimizer and state and needed - state < card:
        remedies.append(_stateless_optimizer(work, optimizer, state))
    remedies.sort(key=lambda remedy: remedy.returns or 0, reverse=True)
    if is_training and work.weights < card:
        remedies.append(Remedy("Or train only some layers, or adapters such as LoRA."))
    elif not remedies:
        remedies.append(Remedy("Quantise the weights, or spread them over devices."))
    subject = as_label(work.name) if work.name else "This model"
    title = f"{subject} can never {'be trained' if is_training else 'fit'} on this GPU as it is"
    return Finding("model-too-large", title, tuple(evidence), tuple(remedies), "error")


def _half_precision(statement: Statement, work: Work, needed: int) -> Remedy:
    is_moving = work.stage == "moving"
    code = (
        rewrites.with_call_before(statement.text, ("cuda", "to"), ".half()") if is_moving else None
    )
    dtype = "float16" if is_moving else "bfloat16"
    text = (
        f"In half precision it would need {format_size(needed // 2)}. Cast the weights and inputs"
    )
    return rewrites.edit(f"{text} to `{dtype}`.", statement.text, code, needed // 2, "less precise")


def _stateless_optimizer(work: Work, optimizer: Optimizer, state: int) -> Remedy:
    code = None
    if optimizer.name and work.name and optimizer.learning_rate:
        arguments = f"{work.name}.parameters(), lr={optimizer.learning_rate:g}"
        code = f"{optimizer.name} = torch.optim.SGD({arguments})"
    return Remedy("Use an optimizer without state.", code, state, "it needs its own learning rate")


def _optimizer_step(facts: TensorFacts, work: Work) -> Finding | None:
    optimizer = work.optimizer
    if work.stage != "step" or not optimizer or not optimizer.is_foreach:
        return None
    code = f'for group in {optimizer.name}.param_groups:\n    group["foreach"] = False'
    remedy = Remedy(
        "Update one parameter at a time.",
        code if optimizer.name else None,
        work.trainable,
        "slower",
    )
    evidence = (
        f"{optimizer.kind} updates all parameters at once, through a temporary copy of each: "
        f"{format_size(work.trainable)} on top of the weights, gradients and state."
    )
    return Finding(
        "optimizer-step", "The optimizer's step is the peak", (evidence,), (remedy,), "error"
    )


def _inference(facts: TensorFacts, work: Work) -> Finding | None:
    if not work.is_inference or not facts.is_telling(facts.saved):
        return None
    code = rewrites.without_gradients(facts.statement.text)
    remedy = rewrites.edit(
        "Run it under `torch.no_grad()`.", facts.statement.text, code, facts.saved
    )
    evidence = (
        f"{as_label(work.name) if work.name else 'The model'} had saved {format_size(facts.saved)} "
        "of activations for a backward pass that this code never runs. `eval()` does not stop that."
    )
    return Finding(
        "inference-with-grad", "Inference is building a graph", (evidence,), (remedy,), "error"
    )


def _whole_data_set(facts: TensorFacts, work: Work) -> Finding | None:
    batch = work.batch
    if not batch or not batch.data_set or not (rows := _rows_that_fit(facts, work, batch)):
        return None
    evidence = [
        f"Its first dimension, {batch.rows:,}, is the batch, whatever batch size is set elsewhere."
    ]
    rows = min(rows, _LARGEST_CHUNK)
    text, code = f"Pass it in batches; about {rows:,} rows would fit (an estimate).", None
    if work.is_inference:
        code = rewrites.in_chunks(facts.statement.text, batch, rows)
        if facts.is_telling(facts.saved):
            evidence.append(
                f"Without `torch.no_grad()`, it also kept {format_size(facts.saved)} of graph."
            )
    remedy = rewrites.edit(text, facts.statement.text, code, _saving(facts, batch, rows))
    title = f"All of {as_label(batch.data_set)} goes through the model at once"
    return Finding("whole-data-set", title, tuple(evidence), (remedy,), "error")


def _batch(facts: TensorFacts, work: Work) -> Finding | None:
    batch = work.batch
    if not batch or not (rows := _rows_that_fit(facts, work, batch)):
        return None
    cost = None if work.is_inference else f"accumulate {batch.rows // rows} batches to train alike"
    text = f"A batch of about {rows:,} would fit (an estimate)."
    if batch.passed_by is not None:
        text += f" Pass it as `{batch.setting}`."
    old = batch.passed_by or (None if batch.setting else batch.loader)
    code, saving = _with_batch_size(batch, rows), _saving(facts, batch, rows)
    remedy = rewrites.edit(text, old, code, saving, cost)
    how_far = f"the forward pass was {work.progress:.0%} done" if work.progress < 1 else "it failed"
    evidence = f"Its activations had taken {format_size(facts.activations)} when {how_far}."
    title = f"A batch of {batch.rows:,} is too large"
    return Finding("batch-too-large", title, (evidence,), (remedy,), "error")


def _with_batch_size(batch: Batch, rows: int) -> str | None:
    if batch.passed_by is not None:  # assigning a global would not reach a parameter
        return rewrites.with_number(batch.passed_by, batch.rows, rows)
    setting = batch.setting and f"{batch.setting} = {rows}"
    loader = batch.loader and rewrites.with_argument(
        batch.loader, "batch_size", batch.setting or str(rows)
    )
    return "\n".join(filter(None, [setting, loader])) or None


def _rows_that_fit(facts: TensorFacts, work: Work, batch: Batch) -> int | None:
    """A power of two. None where the batch is not what fills the GPU."""
    failure = facts.failure
    so_far = facts.activations + (failure.requested or 0)
    if work.stage not in ("forward", "backward") or so_far < facts.room * 2 * _TELLING:
        return None
    copies = 1 + (work.optimizer.copies or 0 if work.optimizer else 0)
    to_come = (
        0 if work.is_inference else max(0, work.trainable * copies - facts.gradients_and_state)
    )
    room = facts.room - (failure.allocated or 0) + facts.activations - to_come
    # Without a graph, a layer needs its input, its output and one temporary.
    needed = 3 * so_far if work.is_inference else so_far / work.progress
    rows = min(batch.rows // 2, int(batch.rows * room / needed * _BATCH_MARGIN))
    return 1 << rows.bit_length() - 1 if rows > 0 else None


def _saving(facts: TensorFacts, batch: Batch, rows: int) -> int:
    so_far = facts.activations + (facts.failure.requested or 0)
    return min(facts.room, so_far * (batch.rows - rows) // batch.rows)
