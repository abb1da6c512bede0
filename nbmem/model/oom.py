"""What the kernel knows about a memory error beyond its message."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nbmem.model.holders import Family
from nbmem.model.tally import Use

IdleSort = Literal["models", "variables", "outputs", "error"]
Need = Literal["values", "tensors", "graphs"]
KeptSort = Literal["graphs", "sum", "tensors", "models", "trainers"]
Stage = Literal["building", "moving", "forward", "backward", "step"]
Stack = Literal["plain", "trainer", "lightning"]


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
    classes: tuple[str, ...] = ()
    """The libraries' classes whose methods it had entered."""
    loop_start: str = ""
    """The first simple statement of the outermost loop that was running."""
    inner_shape: tuple[int, ...] = ()
    """Of the last array or table whose method it had entered."""
    later: tuple[str, ...] = ()
    """The statements after it, if it stands at a cell's left margin."""
    collector: str = ""
    """The innermost running statement that has a comprehension: itself, or one that called it."""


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
    """The statement that adds to it, if that adds the tensor or model, or a record with it."""
    is_local: bool = False
    is_made_anew: bool = False
    """A rerun of the cell assigns its variable first."""
    container: str = "list"
    own_size: int | None = None
    """What its tensors' own elements take, which is less than `size` if they are views."""
    turns: int | None = None
    """How many items the loop would have added in all."""
    fields: tuple[str | int, ...] = ()
    """Where its items are records, the keys or positions that have the tensors or models."""
    has_mappings: bool = False
    """Its items are dictionaries of nothing but tensors, such as a model's `state_dict`."""
    needed_as: Need = "values"
    """What later code needs its items to be: `torch.stack` takes no numbers."""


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
    length: int | None = None
    """Of a sequence."""
    side: int | None = None
    """Of an image."""
    is_tokens: bool = False
    held: int = 0
    """Its own bytes on the GPU, where a variable has them."""
    data_set: str | None = None
    """The variable that was passed whole."""
    call: str | None = None
    """The model's call in the failing statement."""
    arguments: tuple[str, ...] = ()
    """That call's tensors with a row for each item; `**name` for a dictionary of them."""
    is_result_used: bool = False
    """Later lines read what the statement assigns, and may need it on the GPU."""


@dataclass(frozen=True, slots=True)
class Layers:
    """The outputs of a model's layers, in elements for one item of the batch."""

    total: float
    """Without the logits."""
    reached: float
    """Of those that had run."""
    widest: float
    logits: float = 0
    """Of a last layer that has a column for each word of a vocabulary."""
    has_norms: bool = False
    blocks: int = 0
    """How many alike it is a stack of."""
    block_input: float = 0
    saved: int = 0
    """The bytes that the whole batch had saved for the backward pass, without logits or weights."""


@dataclass(frozen=True, slots=True)
class Generation:
    """A call of `generate`."""

    sequences: int
    """For each prompt: its beams, or its samples."""
    prompt: int
    length: int
    """The most tokens, with the prompt's."""
    padding: int


@dataclass(frozen=True, slots=True)
class Gathering:
    """The predictions that Trainer's evaluation keeps until its end."""

    size: int
    rows: int
    all_rows: int | None
    rows_in_a_batch: int
    has_argmax: bool
    """`compute_metrics` takes an `argmax` of its own."""


@dataclass(frozen=True, slots=True)
class Work:
    """The PyTorch model that was running."""

    name: str | None
    stage: Stage
    weights: int
    """Zero if that is not known."""
    trainable: int
    is_half: bool
    is_inference: bool
    builds_graph: bool
    optimizer: Optimizer | None = None
    batch: Batch | None = None
    layers: Layers | None = None
    stack: Stack = "plain"
    family: Literal["transformers", "sequential", "other"] = "other"
    is_mixed: bool = False
    checkpointing: Literal["on", "possible", "unknown"] = "unknown"
    accumulation: int = 1
    steps_passed: int = 0
    present: int = 0
    """Its weights, gradients and optimizer state that were on the GPU at the failure."""
    is_moved: bool = False
    """They have since gone to the CPU."""
    cache_for_a_token: int = 0
    """The bytes of keys and values."""
    generation: Generation | None = None
    gathering: Gathering | None = None


@dataclass(frozen=True, slots=True)
class SpareGpu:
    ordinal: int
    free: int
    to_move: tuple[tuple[str, Family], ...] = ()
    """The variables on the full GPU that the cell reads."""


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
    is_polars: bool = False
