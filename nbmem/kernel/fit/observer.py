"""Sees which models and optimizers a step uses, and what each layer keeps for the backward pass."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from nbmem.diagnosis.fit.answer import Blocks
from nbmem.kernel.fit.backups import storages_of, tensors_in
from nbmem.kernel.oom.models import state_copies
from nbmem.model.fit import LayerUse

_torch = sys.modules["torch"]


class ReachedOptimizer(BaseException):
    """Ends a step that is only being counted."""


class Observer:
    def __init__(self, before_update: Callable[[Any], None]) -> None:
        """`before_update` is given each tensor that an optimizer is about to change."""
        self.models: dict[int, Any] = {}
        self.optimizers: dict[int, Any] = {}
        self.is_mixed = False
        self.saved = Counter[int]()
        """In the latest step, by the id of the innermost layer; 0 outside any."""
        self.inputs = Counter[int]()
        self.on_update: Callable[[], object] = lambda: None
        self._before_update = before_update
        self._stack: list[int] = []
        self._seen: set[int] = set()
        self._updated: set[int] = set()
        self._highest = Counter[int]()
        self._only_counts = False

    @contextlib.contextmanager
    def watching(self, only_counts: bool = False) -> Iterator[None]:
        """With `only_counts`, nothing is kept for the backward pass, and no optimizer runs."""
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self.saved, self.inputs, self._highest = Counter(), Counter(), Counter()
        self._stack, self._seen, self._only_counts = [], set(), only_counts
        modules = _torch.nn.modules.module
        with (
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave),
            register_optimizer_step_pre_hook(self._update),
            _torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack),
        ):
            try:
                yield
            finally:
                self.saved = max(self.saved, self._highest, key=Counter.total)

    def find_optimizers(self, candidates: list[Any]) -> None:
        """For a step that never got as far as its optimizer."""
        own = set(map(id, self.parameters()))
        for optimizer in candidates if not self.optimizers else ():
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                self.optimizers = {id(optimizer): optimizer}

    def parameters(self) -> list[Any]:
        of_models = (p for model in self.models.values() for p in model.parameters())
        groups = (g for optimizer in self.optimizers.values() for g in optimizer.param_groups)
        return list(
            {id(p): p for p in [*of_models, *(p for g in groups for p in g["params"])]}.values()
        )

    def sizes(self, place: str) -> tuple[int, int, int]:
        """Returns the bytes of weights, gradients and optimizer state on a type of device."""
        parameters = [p for p in self.parameters() if p.device.type == place]
        buffers = [b for model in self.models.values() for b in model.buffers()]
        is_training = self.optimizers or any(p.grad is not None for p in parameters) or self.saved
        trained = [p for p in parameters if p.requires_grad and is_training]
        gradients = sum(p.numel() * p.element_size() for p in trained)
        state = 0
        for optimizer in self.optimizers.values():
            values = state_of(optimizer)
            own = (
                p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
            )
            expected = (state_copies(optimizer) or 0) * sum(
                p.numel() * p.element_size() for p in own
            )
            state += size_of(values, place) if values else expected
        return size_of([*parameters, *buffers], place), gradients, state

    def layers(self, saved: Counter[int], rows: int) -> tuple[LayerUse, ...]:
        """`saved` is what `rows` more items made each layer keep."""
        sizes, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for model in self.models.values():
            for name, layer in model.named_modules():
                kind = type(layer).__name__
                key = re.sub(r"(?<![^.])\d+(?=\.)", "*", name) or kind, kind
                if (size := saved.pop(id(layer), 0) // rows) > 0:
                    sizes[key] += size
                    counts[key] += 1
        return tuple(LayerUse(*key, counts[key], size) for key, size in sizes.items())

    def blocks(self, saved: Counter[int], rows: int, last_rows: int) -> Blocks | None:
        """Finds the sequence of like blocks that keeps most."""
        found = []
        for parent in (layer for model in self.models.values() for layer in model.modules()):
            blocks = [
                child for child in parent.children() if next(child.children(), None) is not None
            ]
            if len(blocks) > 2 and isinstance(parent, (_torch.nn.ModuleList, _torch.nn.Sequential)):
                kept = sum(saved[id(layer)] for block in blocks for layer in block.modules())
                inputs = sum(self.inputs[id(block)] for block in blocks)
                found.append(Blocks(len(blocks), kept / rows, inputs / last_rows))
        best = max(found, key=lambda blocks: blocks.saved, default=None)
        return best if best and best.saved > best.inputs * 1.5 else None

    def _enter(self, layer: Any, arguments: Any) -> None:
        if not self._stack and _torch._C._current_graph_task_id() < 0:
            self.models[id(layer)] = layer
        self._stack.append(id(layer))
        self.inputs[id(layer)] = sum(
            t.numel() * t.element_size() for t in tensors_in(arguments[:1])
        )
        self.is_mixed |= _torch.is_autocast_enabled()

    def _leave(self, layer: Any, arguments: Any, output: Any) -> None:
        while self._stack and self._stack.pop() != id(layer):
            pass

    def _update(self, optimizer: Any, arguments: Any, options: Any) -> None:
        is_new = id(optimizer) not in self._updated
        self.optimizers[id(optimizer)] = optimizer
        self.on_update()
        if self._only_counts:
            raise ReachedOptimizer
        # One that runs only on every few steps is not seen by the first.
        if is_new:
            self._updated.add(id(optimizer))
            trained = [
                p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
            ]
            for tensor in tensors_in([trained, state_of(optimizer)]):
                self._before_update(tensor)

    def _pack(self, tensor: Any) -> Any:
        base = tensor if tensor._base is None else tensor._base
        if isinstance(base, _torch.nn.Parameter):
            return tensor.detach()
        for storage in storages_of(tensor):
            # Without the graph to keep it, a storage's address is used again; its tensor's is too.
            if storage._cdata not in self._seen or (
                self._only_counts and not hasattr(base, "_counted")
            ):
                self._seen.add(storage._cdata)
                self.saved[self._stack[-1] if self._stack else 0] += storage.nbytes()
        if self._only_counts and tensor.is_floating_point() and not base.is_leaf:
            base._counted = True
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return tensor.detach()

    def _unpack(self, packed: Any) -> Any:
        if self.saved:  # a backward pass has begun, and a next forward pass starts afresh
            self._highest = max(self.saved, self._highest, key=Counter.total)
            self.saved, self._seen = Counter(), set()
        if type(packed) is not tuple:
            return packed
        shape, stride, dtype, device = packed
        return _torch.empty_strided(shape, stride, dtype=dtype, device=device)


def state_of(optimizer: Any) -> list[Any]:
    return [value for each in optimizer.state.values() for value in each.values()]


def size_of(values: list[Any], place: str) -> int:
    storages = (s for tensor in tensors_in(values) for s in storages_of(tensor))
    return sum({s._cdata: s.nbytes() for s in storages if s.device.type == place}.values())
