"""PyTorch's hooks: on which layers they are, and which variables they fill."""

import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbmem.heap.safe_inspect import class_name, instance_dict, is_a

REGISTRIES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


class HookTable(NamedTuple):
    layer: str
    """Its path."""
    registry: str
    hooks: dict[int, object]


def hook_tables(name: str, model: object) -> Iterator[HookTable]:
    pending, seen = [(name, model)], set()
    while pending:
        path, layer = pending.pop()
        if layer is None or id(layer) in seen:
            continue
        seen.add(id(layer))
        stored = instance_dict(layer)
        yield from (HookTable(path, r, stored[r]) for r in REGISTRIES if stored.get(r))
        for key, child in reversed(list(dict.items(stored.get("_modules", {})))):
            pending.append((path + (f"[{key}]" if key.isdecimal() else f".{key}"), child))


def fills(hook: Any, value: object) -> bool:
    """Whether the hook is, names, or has been handed this object."""
    if type(hook) is types.MethodType:
        return hook.__self__ is value or fills(hook.__func__, value)
    if type(hook) is types.FunctionType:
        near = [hook.__globals__.get(name) for name in hook.__code__.co_names]
        near += [*gc.get_referents(*hook.__closure__ or ()), *(hook.__defaults__ or ())]
        return any(item is value for item in near)
    parts = [part for part in gc.get_referents(hook) if not is_a(part, type)]
    is_near = any(item is value for item in [hook, *parts, *gc.get_referents(*parts)])
    return is_near or any(fills(p, value) for p in parts if type(p) is types.FunctionType)


def name_of(hook: Any) -> str:
    if type(hook) is types.MethodType:
        hook = hook.__func__
    if type(hook) is types.FunctionType:
        return hook.__qualname__.rpartition("<locals>.")[2]
    return class_name(type(hook))
