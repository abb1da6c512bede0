"""Counts of bytes, by device and by role."""

import typing
from collections import Counter
from typing import Literal

RAM = "ram"
ABSENT = "absent"
"""Address space with no RAM behind it: mapped files, and pages never written. Any other place is a
device as frameworks name it, such as `cuda:1`."""

Use = Literal[
    "weights",
    "gradients",
    "optimizer state",
    "data",
    "activations",
    "saved",
    "objects",
    "common objects",
]
"""`saved` is seen only by autograd. `common objects` are small strings and numbers, of which each
container that has them bears a share. A buffer with several uses counts under the first."""

USES: tuple[Use, ...] = typing.get_args(Use)


class Tally(Counter[tuple[str, Use]]):
    def at(self, place: str, *uses: Use) -> int:
        """The bytes in one place; with `uses`, only those."""
        return sum(self[place, use] for use in uses or USES)

    @property
    def ram(self) -> int:
        return self.at(RAM)

    @property
    def absent(self) -> int:
        return self.at(ABSENT)

    @property
    def devices(self) -> dict[str, int]:
        places = {place for (place, _), size in self.items() if size} - {RAM, ABSENT}
        return {place: self.at(place) for place in sorted(places)}

    @property
    def gpu(self) -> int:
        return sum(size for (place, _), size in self.items() if place not in (RAM, ABSENT))

    @property
    def size(self) -> int:
        return sum(size for (place, _), size in self.items() if place != ABSENT)

    @property
    def has_graph(self) -> bool:
        return any(size for (_, use), size in self.items() if use in ("activations", "saved"))

    def returnable(self) -> "Tally":
        return Tally({key: size for key, size in self.items() if key[1] != "common objects"})
