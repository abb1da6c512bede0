"""A running cell's steady growth, and when it will reach the limit."""

from dataclasses import dataclass

from nbmem.model.value import Value


@dataclass(frozen=True, slots=True)
class Forecast(Value):
    gpu: int | None
    """Its index; None for RAM."""
    rate: int
    """In bytes a second."""
    seconds_left: float
    seconds_rising: float
