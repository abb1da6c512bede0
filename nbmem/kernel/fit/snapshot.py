"""The state of every model, optimizer, scheduler and random generator, to put back after `fit`.

A step may reach any of them by any way, so all that the process has are noted. That takes only
references; the contents of tensors are for `backups`.
"""

import functools
import gc
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbmem.heap.safe_inspect import instance_dict

_STATEFUL = (
    ("torch.nn", "Module"),
    ("torch.optim", "Optimizer"),
    ("torch.optim.lr_scheduler", "LRScheduler"),
    ("torch.optim.lr_scheduler", "ReduceLROnPlateau"),
    ("torch.amp", "GradScaler"),
    ("torch.cuda.amp", "GradScaler"),
    ("accelerate", "Accelerator"),
    ("transformers.trainer", "Trainer"),
)
_DEPTH = 4
_LONGEST = 100_000


class Snapshot:
    def __init__(self, variables: Iterable[object]) -> None:
        self.leaves: list[tuple[Any, Any, Any]] = []
        """Each parameter, with its data and its gradient."""
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._generators: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate())
        ]
        self._torch = torch = sys.modules.get("torch")
        self._had_cuda = bool(torch and torch.cuda.is_initialized())
        classes = tuple(filter(None, (vars(sys.modules.get(m, sys)).get(n) for m, n in _STATEFUL)))
        numpy_random = sys.modules.get("numpy.random")
        bits = (numpy_random.BitGenerator,) if numpy_random else ()
        tensor = (torch.Tensor,) if torch else ()
        for value in instances((*classes, *bits, *tensor, random.Random)):
            if issubclass(type(value), classes):
                self._note_object(value)
            elif issubclass(type(value), tensor):
                self._note_tensor(value)
            elif issubclass(type(value), bits):
                self._generators.append(functools.partial(setattr, value, "state", value.state))
            elif type(value) is random.Random:
                self._generators.append(functools.partial(value.setstate, value.getstate()))
        if numpy_random:  # it caches half of each pair of normal numbers
            self._generators.append(
                functools.partial(numpy_random.set_state, numpy_random.get_state(legacy=False))
            )
        if torch:
            own = [value for value in variables if type(value) is torch.Generator]
            for generator in [torch.default_generator, *torch.cuda.default_generators, *own]:
                self.note_generator(generator)

    def note_generator(self, generator: Any) -> None:
        self._generators.append(functools.partial(generator.set_state, generator.get_state()))

    def had_state(self, optimizer: Any) -> bool:
        return bool(self._containers.get(id(optimizer.state), (None, None))[1])

    def restore_objects(self) -> None:
        """Drops what the steps made, such as optimizer state, and so makes room for the rest."""
        for container, contents in self._containers.values():
            if not _is_unchanged(container, contents):
                container.clear()
                (container.extend if type(contents) is list else container.update)(contents)
        for leaf, data, _ in self.leaves:
            leaf.grad = None
            if leaf.data_ptr() != data.data_ptr() or leaf.device != data.device:
                leaf.data = data

    def restore_rest(self) -> None:
        for leaf, _, gradient in self.leaves:
            leaf.grad = gradient
        for restore in reversed(self._generators):  # the earliest state of each comes last
            restore()
        if self._torch and not self._had_cuda:
            for generator in self._torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())

    def _note_object(self, value: object) -> None:
        # A lazy layer changes its class when it first runs, which cannot be undone.
        if "_initialize_hook" not in (stored := instance_dict(value)):
            self._note_container(stored, _DEPTH)

    def _note_container(self, value: Any, depth: int) -> None:
        is_dict = issubclass(type(value), dict) and type(value).__module__ in (
            "builtins",
            "collections",
        )
        is_container = is_dict or type(value) is list or type(value) is set
        if depth and is_container and id(value) not in self._containers and len(value) < _LONGEST:
            self._containers[id(value)] = value, dict(value) if is_dict else type(value)(value)
            for member in list(value.values() if is_dict else value):
                self._note_container(member, depth - 1)

    def _note_tensor(self, tensor: Any) -> None:
        torch: Any = self._torch
        is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        is_trained = is_plain and (tensor.requires_grad or type(tensor) is torch.nn.Parameter)
        if is_trained and tensor.is_leaf and tensor.layout == torch.strided and not tensor.is_meta:
            self.leaves.append((tensor, tensor.data, tensor.grad))


def instances(classes: tuple[type, ...]) -> Iterator[Any]:
    everything = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, everything)}
    wanted = {key for key, kind in kinds.items() if issubclass(kind, classes)}
    return (value for value in everything if id(type(value)) in wanted)


def _is_unchanged(container: Any, contents: Any) -> bool:
    def ids(value: Any) -> list[int]:
        return list(map(id, [*value, *value.values()] if isinstance(value, dict) else value))

    return ids(container) == ids(contents)
