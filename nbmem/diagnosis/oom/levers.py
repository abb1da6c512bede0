"""The changes, other than the batch's size, that make a step need less."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nbmem.diagnosis.oom import estimate, rewrites
from nbmem.diagnosis.oom.batch_edits import TRAINER_ARGUMENTS
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.setup import Setup
from nbmem.diagnosis.step_memory import StepMemory
from nbmem.model.oom import Batch, Optimizer, Work

_LENGTH = r"(?i)len|block_size|context|ctx|^t$"
_SIDE = r"(?i)size|res|width|height|^[hw]$"
_ADAPTERS = 0.004  # of the weights, for rank 8 on every linear layer, in float32


@dataclass(frozen=True)
class Lever:
    action: str
    """It completes a sentence: `use mixed precision`."""
    cost: str
    burden: int
    """Orders the costs: time before a change in the results, a small change before a large."""
    effect: Callable[[StepMemory], StepMemory]
    rewrite: Callable[[Setup], Setup | None]
    is_at_hand: bool = True
    """False if it needs a package that is not installed."""
    group: str = ""
    """Of the levers in a group, only one can be used."""


def levers_for(facts: TensorFacts, work: Work) -> list[Lever]:
    found = [*_shorter_inputs(facts, work, work.batch)] if work.batch else []
    if not work.is_half:
        found.append(_half_weights(facts, work))
    if not (work.is_half or work.is_mixed) and work.layers:
        found.append(_mixed_precision(facts, work))
    if not work.is_inference:
        found += [*_checkpointing(facts, work), *_optimizers(facts, work), *_lora(facts, work)]
    return found


def _checkpointing(facts: TensorFacts, work: Work) -> Iterator[Lever]:
    layers, name = work.layers, work.name
    if not layers or work.checkpointing == "on" or layers.blocks < 4:
        return
    settings = '{"use_reentrant": False}'

    def rewrite(setup: Setup) -> Setup | None:
        if work.checkpointing != "possible":
            return None
        if work.stack == "trainer":
            return setup.with_keywords(
                TRAINER_ARGUMENTS,
                gradient_checkpointing=True,
                gradient_checkpointing_kwargs=settings,
            )
        if work.family == "transformers" and work.stack == "plain" and name:
            return setup.after(
                name, f"{name}.gradient_checkpointing_enable({settings})\n{name}.train()"
            )
        call = work.batch and work.batch.call
        if work.family != "sequential" or not call:
            return None
        function, _, argument = call[:-1].partition("(")
        count = estimate.segments(layers)
        new = f"checkpoint_sequential({function}, {count}, {argument}, use_reentrant=False)"
        changed = setup.at(facts.statement.text, lambda text: text.replace(call, new))
        return changed and changed.before(
            "from torch.utils.checkpoint import checkpoint_sequential"
        )

    yield Lever(
        "turn on gradient checkpointing",
        "about 30% slower, with the same results",
        2,
        lambda memory: estimate.checkpointed(memory, work, layers),
        rewrite,
    )


def _halved(memory: StepMemory, work: Work, share: float) -> StepMemory:
    is_loss = work.layers and work.layers.logits  # which is taken in float32 all the same
    return replace(
        memory, saved=memory.saved * share, passing=memory.passing / (1 if is_loss else 2)
    )


def _mixed_precision(facts: TensorFacts, work: Work) -> Lever:
    is_bf16 = facts.tools.has_bfloat16
    manager = f'torch.autocast("cuda", torch.{"bfloat16" if is_bf16 else "float16"})'

    def rewrite(setup: Setup) -> Setup | None:
        if work.stack == "trainer":
            return setup.with_keywords(TRAINER_ARGUMENTS, **{"bf16" if is_bf16 else "fp16": True})
        if work.stack == "lightning":
            return setup.with_keywords("Trainer", precision=f'"{"bf" * is_bf16}16-mixed"')
        if not (work.batch and work.batch.call) or "backward" in facts.statement.text:
            return None
        return setup.at(facts.statement.text, lambda text: rewrites.within(manager, text))

    needs_scaler = work.stack == "plain" and not (is_bf16 or work.is_inference)
    casts = 0 if work.is_inference else work.weights / 2
    return Lever(
        "use mixed precision",
        "changes the results slightly" + ", and wants a `GradScaler`" * needs_scaler,
        4,
        lambda memory: replace(_halved(memory, work, 0.62), casts=casts),
        rewrite,
        group="precision",
    )


def _half_weights(facts: TensorFacts, work: Work) -> Lever:
    dtype = "float16" if work.is_inference and not facts.tools.has_bfloat16 else "bfloat16"

    def effect(memory: StepMemory) -> StepMemory:
        parts = {n: getattr(memory, n) / 2 for n in ("weights", "gradients", "state", "update")}
        return replace(memory if work.is_mixed else _halved(memory, work, 0.55), casts=0, **parts)

    def rewrite(setup: Setup) -> Setup | None:
        if work.stack == "lightning":
            return setup.with_keywords("Trainer", precision='"bf16-true"')
        if not (work.name and work.batch and work.batch.is_tokens):  # other inputs need a cast too
            return None
        setup = setup.after(work.name, f"{work.name} = {work.name}.to(torch.{dtype})")
        if work.stack == "trainer" and work.is_mixed:
            return setup.with_keywords(TRAINER_ARGUMENTS, fp16=False)
        return setup

    return Lever(
        f"keep the weights in `{dtype}`",
        "changes the results",
        12,
        effect,
        rewrite,
        group="precision",
    )


def without_foreach(setup: Setup, optimizer: Optimizer) -> Setup | None:
    changed = setup.with_keywords(optimizer.kind, foreach=False)
    if not changed and optimizer.name:
        lines = f'for group in {optimizer.name}.param_groups:\n    group["foreach"] = False'
        return setup.after(optimizer.name, lines)
    return changed or setup.with_keywords(TRAINER_ARGUMENTS, optim='"adamw_torch_fused"')


def _optimizers(facts: TensorFacts, work: Work) -> Iterator[Lever]:
    optimizer = work.optimizer
    if not optimizer or not optimizer.copies:
        return
    rate = f", lr={optimizer.learning_rate:g}" if optimizer.learning_rate else ""

    def swapped(in_trainer: str, function: str, rest: str, setup: Setup) -> Setup | None:
        if work.stack == "trainer":
            return setup.with_keywords(TRAINER_ARGUMENTS, optim=f'"{in_trainer}"')

        def call_again(text: str) -> str | None:
            call = rewrites.call_of(text, optimizer.kind)
            new = call and call.args and f"{function}({ast.unparse(call.args[0])}{rest})"
            return rewrites.with_call_replaced(text, optimizer.kind, lambda _: new) if new else None

        changed = setup.changed(call_again)
        return changed and changed.before("import bitsandbytes") if "8bit" in function else changed

    if optimizer.is_foreach:
        yield Lever(
            "update one parameter at a time",
            "slower, with the same results",
            1,
            lambda memory: replace(memory, update=0),
            lambda setup: without_foreach(setup, optimizer),
            group="optimizer",
        )
    has_package = "bitsandbytes" in facts.tools.packages
    yield Lever(
        "use an 8-bit optimizer",
        "changes the results slightly" + ", and needs bitsandbytes" * (not has_package),
        6,
        lambda memory: replace(memory, state=memory.state / (2 if work.is_half else 4), update=0),
        lambda setup: swapped("adamw_bnb_8bit", "bitsandbytes.optim.AdamW8bit", rate, setup),
        has_package,
        "optimizer",
    )
    name = "Adafactor" if facts.tools.has_adafactor or work.stack == "trainer" else "SGD"
    yield Lever(
        f"use {name}, which keeps almost no state",
        "changes the results, and may need another learning rate",
        8,
        lambda memory: replace(memory, state=0, update=0),
        lambda setup: swapped("adafactor", f"torch.optim.{name}", rate, setup),
        group="optimizer",
    )


def _lora(facts: TensorFacts, work: Work) -> Iterator[Lever]:
    name, has_package = work.name, "peft" in facts.tools.packages
    if work.family != "transformers" or work.trainable < work.weights / 2:
        return
    lines = (
        f"from peft import LoraConfig, get_peft_model\n{name}.zero_grad()\n"
        f'{name} = get_peft_model({name}, LoraConfig(target_modules="all-linear"))'
    )

    def effect(memory: StepMemory) -> StepMemory:
        adapters = work.weights * _ADAPTERS * (1.5 if work.is_half else 1)
        weights = memory.weights + adapters
        return replace(memory, weights=weights, gradients=adapters, state=2 * adapters, update=0)

    yield Lever(
        "train LoRA adapters",
        "changes the results: the weights stay frozen" + "; needs peft" * (not has_package),
        20,
        effect,
        lambda setup: setup.after(name, lines) if name and work.stack != "lightning" else None,
        has_package,
    )


def _shorter_inputs(facts: TensorFacts, work: Work, batch: Batch) -> Iterator[Lever]:
    """Yields a half, a quarter and an eighth of the tokens or pixels."""
    for parts in (2, 4, 8) if (batch.length or batch.side or 0) >= 64 else ():
        yield _shorter_input(facts, work, batch, parts)


def _shorter_input(facts: TensorFacts, work: Work, batch: Batch, parts: int) -> Lever:
    length = (batch.length or 0) // parts
    side = int((batch.side or 0) / parts**0.5) // 32 * 32

    def rewrite(setup: Setup) -> Setup | None:
        if batch.side:
            return setup.with_size(_SIDE, batch.side, side, slice(-2, None))
        if changed := setup.with_size(_LENGTH, batch.length or 0, length, slice(1, 2)):
            return changed
        call = batch.call if work.family == "transformers" else None
        new = call and rewrites.with_inputs_sliced(call, batch.arguments, f":, :{length}")
        return (
            setup.at(facts.statement.text, lambda t: t.replace(call, new)) if call and new else None
        )

    return Lever(
        f"scale the images down to {side} pixels"
        if batch.side
        else f"cut inputs to {length:,} tokens",
        "changes the results: the model sees less",
        14 + parts,
        lambda memory: replace(memory, saved=memory.saved / parts, passing=memory.passing / parts),
        rewrite,
        group="inputs",
    )
