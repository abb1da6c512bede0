"""What one step of a model needs: a fixed part, and a part for each item of the batch."""

import math
from dataclasses import dataclass

from nbmem.model.sizes import MIB

# The allocator reserves 4% to 12% more than the activations take, and cuBLAS needs a workspace.
_GAPS = 1.08
_WORKSPACE = 64 * MIB
# Of the estimated largest batch: the most to advise, and the least to prefer for dividing evenly.
_MOST, _LEAST = 0.88, 0.56


@dataclass(frozen=True)
class StepMemory:
    weights: float
    gradients: float = 0
    state: float = 0
    other: float = 0
    """What else stays on the GPU."""
    casts: float = 0
    """Autocast's copies of the weights."""
    update: float = 0
    """The optimizer's temporaries."""
    saved: float = 0
    """For each item: what is kept for the backward pass."""
    passing: float = 0
    """For each item: what the widest layer, or the loss, needs on top of that."""
    paired: float = 0
    """For each pair of items, as in a contrastive loss."""
    gaps: float = _GAPS
    workspace: float = _WORKSPACE

    @property
    def fixed(self) -> float:
        return self.other + self.weights + self.gradients + self.state

    @property
    def per_item(self) -> float:
        return self.saved + self.passing

    def peak(self, rows: int) -> int:
        # Gradients appear as activations go, unless they are accumulated; this counts both.
        return round(
            self.fixed + max(self.update, self.casts + rows * (self.per_item + rows * self.paired))
        )

    def largest(self, room: int) -> float:
        """Returns the largest batch that fits; less than 1 if none does."""
        left = room - self.fixed - self.workspace
        if left < self.update:
            return 0
        left = max(0, left - self.casts) / self.gaps
        return (
            2 * left / max(1, self.per_item + math.sqrt(self.per_item**2 + 4 * self.paired * left))
        )


def smaller_batch(rows: int, largest: float) -> int | None:
    """Returns a part of the batch that is safely below the largest, and over half of it."""
    if largest < 1 or rows < 2:
        return None
    parts = max(2, math.ceil(rows / max(1, math.floor(largest * _MOST))))
    evenly = next((rows // n for n in range(parts, 2 * parts) if rows % n == 0), 0)
    return evenly if evenly >= min(largest, rows) * _LEAST else math.ceil(rows / parts)
