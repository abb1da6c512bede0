"""Waits for an allocator that gives freed memory back by itself, and only after a while."""

import sys
import time

from nbmem.kernel.session import Session
from nbmem.model.sizes import MIB

# Polars has jemalloc keep freed pages for 0.5 s, and then 1 s more as reclaimable.
_POLARS_SECONDS = 2.0
_WORTH_WAITING = 16 * MIB


def await_return(session: Session, before: int, expected: int) -> None:
    """`before` is the committed size, which is to fall by `expected`."""
    if "polars" in sys.modules and expected >= _WORTH_WAITING:
        deadline = time.monotonic() + _POLARS_SECONDS
        while session.memory().committed > before - expected * 0.9 and time.monotonic() < deadline:
            time.sleep(0.05)
