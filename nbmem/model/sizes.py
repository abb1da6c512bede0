"""Sizes as people type and read them. Everywhere else they are integer bytes."""

import re
from dataclasses import dataclass, field

from nbmem.model.errors import BadInput

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_LARGEST_SIZE = 1 << 60  # sums of sizes must fit C's 64 bits
_TYPED_SIZE = r"(?i)\s*(\d+\.?\d*|\.\d+)\s*(?:(%)|([kmgt])(ib?|b)?|b|bytes?)?\s*"


@dataclass(frozen=True, slots=True)
class Amount:
    """A typed size: a number of bytes, or a percentage of a limit that is known later."""

    number: float
    is_percentage: bool = False
    typed: str = field(default="", compare=False)

    def of(self, whole: int) -> int:
        return round(self.number * whole / 100 if self.is_percentage else self.number)


def parse_size(text: str) -> Amount:
    """Read `2GB` (decimal), `2GiB`, `2G`, `2Gi` (binary), `1.5 gb`, `80%` or plain bytes."""
    match = re.fullmatch(_TYPED_SIZE, text, re.ASCII)
    if not match or len(match[1]) > 20:
        raise BadInput(f"{text!r} is not a size; write it like 2GB, 1.5GiB, 500M or 80%")
    number, percent, prefix, suffix = float(match[1]), match[2], match[3], match[4] or ""
    if number == 0:
        raise BadInput(f"the size {text!r} must be above zero")
    if percent:
        if number > 100:
            raise BadInput(f"the size {text!r} is more than 100%")
        return Amount(number, is_percentage=True, typed=text.strip())
    base = 1000 if suffix.lower() == "b" else 1024
    size = number * base ** ("kmgt".index(prefix.lower()) + 1) if prefix else number
    if size > _LARGEST_SIZE:
        raise BadInput(f"the size {text!r} is more than any machine has")
    return Amount(size, typed=text.strip())


def format_size(size: int | None) -> str:
    """`763 MiB`, `2.0 GiB`, or `unknown`."""
    if size is None:
        return "unknown"
    if abs(size) < KIB:
        return f"{size} B"
    import humanize

    has_decimal = abs(size) >= GIB - MIB // 2 or MIB <= abs(size) < 10 * MIB
    return humanize.naturalsize(size, binary=True, format="%.1f" if has_decimal else "%.0f")


def format_change(size: int | None) -> str:
    """`+763 MiB`, `−1.2 GiB`; a change under 1 MiB is noise, and reads as `0`."""
    if size is None:
        return "unknown"
    if abs(size) < MIB:
        return "0"
    return ("+" if size > 0 else "−") + format_size(abs(size))


def format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
