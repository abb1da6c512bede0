"""Objects whose end has an effect outside the process: deleting a folder, ending a worker."""

import re
import sys
import types
import weakref
from typing import Any

from nbmem.heap.safe_inspect import class_dict, class_name, mro

# Judged by the names in its code, since most finalizers only free native memory.
_OUTSIDE = re.compile(
    r"(?i)^_*(rm|remove|unlink|delete|kill|terminate|shutdown|close|clean|flush|write|open|send"
    r"|system|run|stop|disconnect|commit|rollback|finish|popen|check_call|rename|replace|dump|save)"
    r"|_(unlink|remove|delete|shutdown|close)"
)
_CALL_DEPTH = 3


def has_outward_del(kind: type) -> bool:
    """Whether the class has a `__del__`, written in Python, that may act outside the process."""
    method = _member(kind, "__del__")
    return type(method) is types.FunctionType and _acts_outside(method, kind, _CALL_DEPTH)


def registered_ids() -> set[int]:
    """Returns the ids of objects with such a registered finalizer, like a `TemporaryDirectory`."""
    entries = [
        (info.weakref, info.func) for info in list(vars(weakref.finalize)["_registry"].values())
    ]
    pools: Any = getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {})
    entries += [(vars(item).get("_weakref"), item._callback) for item in list(pools.values())]
    return {
        id(value)
        for reference, call in entries
        if reference and (value := reference()) is not None
        if _acts_outside(call, type(value), _CALL_DEPTH)
    }


def _acts_outside(call: object, owner: type, depth: int) -> bool:
    if type(call) is types.MethodType or type(call) is classmethod or type(call) is staticmethod:
        call = call.__func__
    if type(call) is types.BuiltinFunctionType:
        is_on_container = class_name(type(call.__self__)) in ("list", "set", "dict", "deque")
        return not is_on_container and bool(_OUTSIDE.search(call.__name__))
    if type(call) is not types.FunctionType:
        return depth == _CALL_DEPTH  # a `partial`, or another callable that cannot be read
    names = call.__code__.co_names
    callees = (call.__globals__.get(name, _member(owner, name)) for name in names)
    return any(map(_OUTSIDE.search, names)) or (
        depth > 0 and any(_acts_outside(callee, owner, depth - 1) for callee in callees)
    )


def _member(kind: type, name: str) -> object:
    return next((class_dict(base)[name] for base in mro(kind) if name in class_dict(base)), None)
