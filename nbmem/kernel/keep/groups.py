"""Tries to pickle each variable, and groups those that share objects.

Each group is a pickle of its own, so one that cannot be loaded takes no other with it.
"""

import enum
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbmem.kernel.keep.pickling import Pickler
from nbmem.model.kept import Skipped

_VALUES = (str, bytes, int, float, bool, complex, tuple, frozenset, types.NoneType, types.CodeType)
_BY_NAME = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum)
_PLAIN = frozenset(map(id, _VALUES))
_LONGEST_REASON = 120


class NoRoom(Exception):
    """A variable is left out, for want of time, RAM or disk."""


@dataclass(eq=False)
class Group:
    names: list[str]
    size: int
    needs_threads: bool = False
    """Writing it may wait for a library's own threads."""


class _Sink:
    def __init__(self, check: Callable[[], None]) -> None:
        self.size, self._check = 0, check

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        self._check()


class _Probe(Pickler):
    def __init__(self, sink: _Sink, namespace: Mapping[str, object]) -> None:
        super().__init__(sink, namespace)
        self.shared: dict[int, object] = {}
        self.needs_threads = False

    def persistent_id(self, value: object) -> str | None:
        # Only an object with a second holder can be shared. Three references are the call's own.
        if id(type(value)) not in _PLAIN and sys.getrefcount(value) > 3 and _has_identity(value):
            self.shared[id(value)] = value
        return super().persistent_id(value)

    def _polars(self, value: Any) -> Any:
        self.needs_threads = True
        return super()._polars(value)


def _has_identity(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return bool(value.__module__ == "__main__")
    module = str(type(value).__module__)
    return not (
        issubclass(type(value), _BY_NAME) or "dtype" in f"{module}{type(value).__name__}".lower()
    )


def find_groups(
    variables: Iterable[tuple[str, object]],
    namespace: Mapping[str, object],
    check: Callable[[], None] = lambda: None,
) -> tuple[list[Group], list[Skipped]]:
    """`check` is called now and then, and may raise `NoRoom`."""
    groups: dict[str, Group] = {}
    first_holder: dict[int, tuple[str, object]] = {}
    skipped = []
    for name, value in variables:
        probe = _Probe(sink := _Sink(check), namespace)
        try:
            probe.dump(value)
        except Exception as error:  # noqa: BLE001 (any class may define how it is pickled)
            skipped.append(Skipped(name, reason_of(error)))
            continue
        size = sink.size + sum(payload.size for payload in probe.payloads)
        group = groups[name] = Group([name], size, probe.needs_threads)
        probe.shared.pop(id(namespace), None)
        others = {
            first_holder.setdefault(key, (name, item))[0] for key, item in probe.shared.items()
        }
        for other in {groups[other] for other in others} - {group}:
            group.names[:0] = other.names
            group.size = max(group.size, other.size)
            group.needs_threads |= other.needs_threads
            groups.update(dict.fromkeys(other.names, group))
    return list(dict.fromkeys(groups.values())), skipped


def reason_of(error: BaseException) -> str:
    text = str(error).partition("\n")[0].replace("`", "'") or type(error).__name__
    return text[:_LONGEST_REASON]
