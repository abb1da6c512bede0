"""What every public value can do: turn into a dictionary and back, and show itself."""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

Format = Literal["text", "html"]
V = TypeVar("V", bound="Value")

_SCALARS = frozenset({int, float, bool, str, types.NoneType})


class Shown:
    """Shows itself in a notebook and in `print`."""

    __slots__ = ()

    # Set by the package, since the model may not import the renderer.
    present: ClassVar[Callable[["Shown", Format], str]]

    def __str__(self) -> str:
        return Shown.present(self, "text")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return Shown.present(self, "html")


class Value:
    """Base of the frozen dataclasses that are stored, or handed to users."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """This value as plain JSON types."""
        fields = {name: getattr(self, name) for name in field_types(type(self))}
        return {n: item if type(item) in _SCALARS else _plain(item) for n, item in fields.items()}

    @classmethod
    def from_dict(cls: type[V], data: Mapping[str, Any]) -> V:
        """The reverse of `to_dict`. Unknown keys are ignored; missing ones take their defaults."""
        hints = field_types(cls)
        return cls(**{name: _typed(hints[name], data[name]) for name in hints if name in data})


class Values(Shown, tuple[V, ...]):
    """A sequence of values that shows itself as a whole."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Repeated, so that IPython finds it before the `__repr__` above.
        super()._repr_pretty_(printer, cycle)


_fields_by_class: dict[type, dict[str, Any]] = {}


def field_types(kind: Any) -> dict[str, Any]:
    if kind not in _fields_by_class:
        hints = typing.get_type_hints(kind)
        _fields_by_class[kind] = {item.name: hints[item.name] for item in dataclasses.fields(kind)}
    return _fields_by_class[kind]


def _plain(item: object) -> Any:
    if isinstance(item, Value):
        return item.to_dict()
    if isinstance(item, (tuple, list)):
        return [_plain(member) for member in item]
    if isinstance(item, dict):
        return {str(key): _plain(member) for key, member in item.items()}
    return item


def _typed(hint: Any, item: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if item is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _typed(arguments[0], item)
    if origin is tuple:
        return tuple(_typed(arguments[0], member) for member in item)
    if origin is None and isinstance(hint, type) and issubclass(hint, Value):
        return hint.from_dict(item)
    return item
