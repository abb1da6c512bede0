"""What the kernel knows about a memory error beyond its message."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nbmem.model.tally import Use

IdleSort = Literal["models", "variables", "outputs", "error"]
KeptSort = Literal["graphs", "sum", "tensors", "models"]
Stage = Literal["moving", "forward", "backward", "step"]


@dataclass(frozen=True, slots=True)
class Operand:
    """An array, tensor or table that the failing statement names."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Statement:
    """The user's statement that was running."""

    text: str = ""
    operands: tuple[Operand, ...] = ()
    callees: tuple[str, ...] = ()
    """The libraries' functions that it had entered, outermost first."""
    has_comprehension: bool = False
    """What one had collected is gone by the time the error arrives."""
    calls: tuple[str, ...] = ()
    """The functions that its text calls."""


@dataclass(frozen=True, slots=True)
class Idle:
    """Memory where the error happened that the failing cell has no use for."""

    sort: IdleSort
    names: tuple[str, ...]
    size: int
    execution_count: int | None = None
    """Of an error."""


@dataclass(frozen=True, slots=True)
class Kept:
    """A container, or a running sum, in which a loop has left things on the GPU."""

    name: str
    members: KeptSort
    count: int
    size: int
    is_scalar: bool
    filled_by: str | None
    """The statement that adds to it, if that adds the tensor or model itself."""
    is_local: bool = False


@dataclass(frozen=True, slots=True)
class Owner:
    """A holder's bytes on the GPU that failed."""

    name: str | None
    """None for a library's own locals, whose names mean nothing to the user."""
    is_hidden: bool
    sizes: Mapping[Use, int]


@dataclass(frozen=True, slots=True)
class Place:
    """Where an error happened."""

    execution_count: int | None
    line: int | None = None
    """As the editor numbers it; or in `file`."""
    file: str | None = None


@dataclass(frozen=True, slots=True)
class Optimizer:
    name: str | None
    kind: str
    copies: int | None
    """How many tensors of each parameter's size it keeps."""
    learning_rate: float | None
    is_foreach: bool
    """It updates all parameters at once, through a temporary copy of each."""


@dataclass(frozen=True, slots=True)
class Batch:
    rows: int
    data_set: str | None = None
    """The variable that was passed whole."""
    call: str | None = None
    """The model's call in the failing statement."""
    argument: str | None = None
    """The data set's name within that call."""
    setting: str | None = None
    """The variable that has the batch size."""
    passed_by: str | None = None
    """Where that variable is a parameter: the statement that called its function."""
    loader: str | None = None
    """The statement that made the loader which the failing loop reads."""
    is_result_used: bool = False
    """Later lines read what the statement assigns, and may need it on the GPU."""


@dataclass(frozen=True, slots=True)
class Work:
    """The PyTorch model that was running."""

    name: str | None
    stage: Stage
    weights: int
    trainable: int
    is_half: bool
    is_inference: bool
    builds_graph: bool
    progress: float
    """The share of its layers that the forward pass had reached."""
    optimizer: Optimizer | None = None
    batch: Batch | None = None


@dataclass(frozen=True, slots=True)
class Merge:
    left: Operand
    right: Operand
    keys: tuple[str, ...]
    """The right table's columns; none for a cross join or an index."""
    rows: int | None
    """What the result would have, where its keys could be read."""
    commonest: tuple[str, int, int] | None = None
    """The key that makes most rows, and how often each side has it."""
    is_cross: bool = False
    is_estimate: bool = False
    """The counts come from a sample of the rows."""
