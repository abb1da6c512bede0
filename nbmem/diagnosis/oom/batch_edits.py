"""Where a batch's size is set, on each stack, and how to pass an input in pieces."""

import ast

from nbmem.diagnosis.oom import rewrites
from nbmem.diagnosis.oom.setup import Setup
from nbmem.model.oom import Batch, Work

TRAINER_ARGUMENTS = r"\w*TrainingArguments|(SFT|DPO|GRPO|ORPO|KTO|Reward)Config"
_BATCH = r"(?i)batch|^bsz?$|^b$"


def with_batch_size(setup: Setup, work: Work, old: int, new: int) -> Setup | None:
    """Where the stack can accumulate gradients, an update still sees as many items."""
    steps = round(work.accumulation * old / new)
    if work.stack == "trainer" and work.is_inference:
        return setup.with_keywords(TRAINER_ARGUMENTS, per_device_eval_batch_size=new)
    if work.stack == "trainer":
        return setup.with_keywords(
            TRAINER_ARGUMENTS, per_device_train_batch_size=new, gradient_accumulation_steps=steps
        )
    changed = setup.with_size(_BATCH, old, new, slice(0, 1))
    changed = changed or setup.with_keywords("DataLoader", batch_size=new)
    if changed and work.stack == "lightning" and not work.is_inference:
        return changed.with_keywords("Trainer", accumulate_grad_batches=steps) or changed
    return changed


def in_pieces(statement: str, work: Work, batch: Batch, rows: int) -> str | None:
    """`y = model(X)` to the same over slices of `X`, joined."""
    call = batch.call or ""
    sliced = rewrites.with_inputs_sliced(call, batch.arguments, f"start : start + {rows}")
    if sliced is None or statement.count(call) != 1:
        return None
    name = batch.arguments[0]
    count = f"len({name})" if name[0] != "*" else f"len(next(iter({name[2:]}.values())))"
    loop = f"for start in range(0, {count}, {rows})"
    if generation := work.generation:
        padding = f"batch_first=True, padding_value={generation.padding}"
        rows_of = f"[\n    row\n    {loop}\n    for row in {sliced}\n]"
        return statement.replace(call, f"torch.nn.utils.rnn.pad_sequence({rows_of}, {padding})")
    if not work.is_inference:
        tree = rewrites.parse(sliced)
        if work.family == "transformers" or not isinstance(tree, ast.Expr):
            return None
        function, _, arguments = sliced[:-1].partition("(")
        sliced = f"torch.utils.checkpoint.checkpoint({function}, {arguments}, use_reentrant=False)"
        joined = statement.replace(call, f"torch.cat([\n    {sliced}\n    {loop}\n])")
        return f"import torch.utils.checkpoint\n{joined}"
    if work.family == "transformers":
        fields = (
            "{\n    k: torch.cat([part[k] for part in parts])\n"
            "    for k, v in parts[0].items() if torch.is_tensor(v) and v.ndim\n}"
        )
        parts = rewrites.without_gradients(f"parts = [\n    {sliced}\n    {loop}\n]")
        return f"{parts}\n{statement.replace(call, f'type(parts[0])(**{fields})')}\ndel parts"
    part = sliced if batch.is_result_used else f"{sliced}.cpu()"
    return rewrites.without_gradients(
        statement.replace(call, f"torch.cat([\n    {part}\n    {loop}\n])")
    )
