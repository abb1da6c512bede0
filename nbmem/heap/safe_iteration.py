"""Reading a container that another thread may be changing.

The iterator of a dictionary, set or deque fails if its container has changed since it was made.
Threads do not take turns within one call into C, so each read here is one such call.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_BLOCK = 1024


def begun_late(begin: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Calls `begin` within the call that takes the first member: one step, if `begin` is native."""
    return itertools.chain.from_iterable(itertools.starmap(begin, [()]))


def first(begin: Callable[[], Iterator[T]], count: int) -> list[T]:
    return list(itertools.islice(begun_late(begin), count))


def in_blocks(begin: Callable[[], Iterator[T]], length: int) -> Iterator[list[T]]:
    """Yields members in blocks. If the container changes, a few may be skipped or repeated."""
    members = begun_late(begin)
    for position in range(0, length, _BLOCK):
        try:
            block = list(itertools.islice(members, _BLOCK))
        except RuntimeError:
            members = itertools.islice(begun_late(begin), position, None)
            block = list(itertools.islice(members, _BLOCK))
        if not block:
            return
        yield block
