"""What keeps memory alive."""

from dataclasses import dataclass
from typing import Literal

from nbmem.model.value import Shown, Value

HolderKind = Literal["variable", "output", "traceback", "figure", "module", "other"]


@dataclass(frozen=True, slots=True)
class Holder(Value, Shown):
    name: str
    """A path as one would type it."""
    kind: HolderKind
    ram: int
    gpu: int
    """Over all GPUs."""
    frees: int
    """RAM and GPU bytes returned if this alone were dropped."""
    description: str = ""
    """Type, shape and dtype: `ndarray (1000, 3) float64`."""
    items: int | None = None
    """Its length, if it is a container."""
    execution_count: int | None = None
    """The cell that made it."""
    estimated: bool = False


@dataclass(frozen=True, slots=True)
class Growth:
    """How much of one cell's growth a holder accounts for."""

    holder: Holder
    ram: int
    gpu: int
