"""Makes a function of the batch size from a Trainer, or from a Lightning module and its loader."""

import contextlib
import copy
import inspect
import itertools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from nbmem.heap.retention import is_of
from nbmem.model.errors import BadInput

Step = Callable[[int], object]

_ROWS_SEARCHED = 2000
_SEARCH_SECONDS = 2
_USAGE = (
    "fit takes a function that runs one step at a batch size, as in `def step(n): ...`, a Hugging "
    "Face Trainer, or a Lightning module with its loader"
)


def step_maker(subject: Any, loader: Any) -> Callable[[], Step]:
    """Checks the arguments. What it returns changes things, so call that after the snapshot."""
    if is_of(subject, "transformers", "Trainer"):
        if subject.train_dataset is None:
            raise BadInput("this Trainer has no train_dataset to make a batch from")
        return lambda: _trainer_step(subject)
    if any(is_of(subject, name, "LightningModule") for name in ("lightning", "pytorch_lightning")):
        return lambda: _lightning_step(subject, loader)
    if not callable(subject) or is_of(subject, "torch", "Module") or loader is not None:
        remark = "" if callable(subject) else ", which is not callable"
        raise BadInput(f"{_USAGE}; this is a {type(subject).__name__}{remark}")
    try:
        inspect.signature(subject).bind(1)
    except TypeError:
        raise BadInput("the step must take one argument, the batch size") from None
    except ValueError:  # it is built in, and has no signature
        pass
    return lambda: subject


def _trainer_step(trainer: Any) -> Step:
    torch, arguments, model = sys.modules["torch"], trainer.args, trainer.model
    batch_of = _batches(trainer.get_train_dataloader())
    if arguments.gradient_checkpointing and not getattr(model, "is_gradient_checkpointing", False):
        model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs=arguments.gradient_checkpointing_kwargs
        )
    trainer.create_optimizer()
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else None

    def step(rows: int) -> None:
        model.train()
        for _ in range(min(2, arguments.gradient_accumulation_steps)):
            inputs = trainer._prepare_inputs(batch_of(rows))
            mixed = (
                torch.autocast(arguments.device.type, dtype) if dtype else contextlib.nullcontext()
            )
            with mixed:
                loss = trainer.compute_loss(model, inputs)
            loss.mean().backward()
        optimizer.step()
        model.zero_grad()

    return step


def _lightning_step(module: Any, loader: Any) -> Step:
    torch, source = sys.modules["torch"], module if loader is None else loader
    if type(source).__name__ != "DataLoader" and hasattr(source, "train_dataloader"):
        try:
            loader = source.train_dataloader()
        except Exception as error:
            raise BadInput("give its loader too, as in nbmem.fit(module, loader)") from error
    batch_of = _batches(loader)
    if module.device.type == "cpu" and torch.cuda.is_available():  # as Lightning's Trainer would
        module.to("cuda")
    # It logs through a running Trainer, and has none here.
    vars(module).update(log=lambda *_, **__: None, log_dict=lambda *_, **__: None)
    optimizer = module.configure_optimizers()
    while isinstance(optimizer, (list, tuple, dict)):
        optimizer = optimizer["optimizer"] if isinstance(optimizer, dict) else optimizer[0]
    takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def step(rows: int) -> None:
        module.train()
        batch = module.transfer_batch_to_device(batch_of(rows), module.device, 0)
        result = module.training_step(batch, *[0] * takes_index)
        optimizer.zero_grad()
        (result["loss"] if isinstance(result, dict) else result).backward()
        optimizer.step()

    return step


def _batches(loader: Any) -> Callable[[int], Any]:
    """Batches repeat the longest row, since the batch that it is padded into decides what fits."""
    if not hasattr(loader, "collate_fn"):
        raise BadInput(f"the loader must be a DataLoader; this is a {type(loader).__name__}")
    data = loader.dataset
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        rows = map(data.__getitem__, range(0, len(data), len(data) // _ROWS_SEARCHED + 1))
    else:
        rows = itertools.islice(data, _ROWS_SEARCHED)  # type: ignore[assignment]
    deadline = time.monotonic() + _SEARCH_SECONDS
    first = next(rows, None)
    if first is None:
        raise BadInput("the data set is empty")
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, rows)
    longest = max(itertools.chain([first], in_time), key=_elements)
    return lambda count: loader.collate_fn([copy.copy(longest) for _ in range(count)])


def _elements(value: Any) -> int:
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    members = list(value.values()) if hasattr(value, "values") else value
    if isinstance(members, (list, tuple)) and members and not isinstance(members[0], (int, float)):
        return sum(map(_elements, members))
    return len(members) if isinstance(members, (list, tuple, str)) else 1
