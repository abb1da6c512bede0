"""Findings, which rules return, and their remedies."""

from dataclasses import dataclass
from typing import Literal

from nbmem.model.value import Shown, Value

Severity = Literal["info", "warning", "error"]

# What a part of a bar stands for. The renderer and the sidebar give each one a colour.
Role = Literal["own", "workers", "hidden", "cache", "overhead", "others", "unknown", "free"]


@dataclass(frozen=True, slots=True)
class Remedy(Value):
    """Something to do. In all prose here, `backticks` mark code."""

    text: str
    code: str | None = None
    """To paste into a cell, with the user's own names."""
    returns: int | None = None
    cost: str | None = None
    action: str | None = None
    """The arguments of a `%nbmem free ...` that does it, where a button may: `free model`."""


@dataclass(frozen=True, slots=True)
class Finding(Value, Shown):
    code: str
    title: str
    evidence: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    severity: Severity = "warning"


@dataclass(frozen=True, slots=True)
class Slice(Value):
    """One part of an account of memory."""

    label: str
    size: int
    role: Role
