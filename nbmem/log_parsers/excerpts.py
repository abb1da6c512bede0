"""From a log of any length, the few stretches worth reading: in linear time and flat memory."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator

from nbmem.log_parsers.cleaning import letters

# Characters. A table fits in the first size; a message still does in the last.
_PIECE_SIZES = (1 << 15, 1 << 13, 1 << 11, 1 << 10)
_ENOUGH = 300_000
_KEPT = 6  # pieces for each cue, from the end: a job's last error is the one that ended it
_OVERLAP = 100  # letters, so that a cue may straddle two pieces
_GAP = "\n[...]\n"


def excerpt(chunks: Iterable[str], cues: frozenset[bytes], tally: bytes) -> tuple[str, int]:
    """The stretches around each cue's first and last appearances, and `tally`'s count in the rest.

    The start and the end are always kept, so a short text comes back whole.
    """
    text, left_out = "", 0
    for size in _PIECE_SIZES:
        text, count = _select(_pieces(chunks, size), cues, tally)
        chunks, left_out = [text], left_out + count
        if len(text) <= _ENOUGH:
            break
    return text, left_out


def _select(source: Iterator[str], cues: frozenset[bytes], tally: bytes) -> tuple[str, int]:
    first_at: dict[bytes, int] = {}
    last_at = {cue: deque[int](maxlen=_KEPT) for cue in cues}
    pieces: dict[int, str] = {}
    count, tail, number = 0, b"", 0
    for number, piece in enumerate(source):
        pieces[number] = piece
        own = letters(piece)
        count += own.count(tally)
        for cue in _cues_in(tail + own, cues) if number else ():
            first_at.setdefault(cue, number)
            last_at[cue].append(number)
        tail = own[-_OVERLAP:]
        if number % 32 == 0:
            pieces = _around(pieces, {0, number}.union(first_at.values(), *last_at.values()))
    pieces = _around(pieces, {0, number}.union(first_at.values(), *last_at.values()))
    kept = [piece if at - 1 in pieces or not at else _GAP + piece for at, piece in pieces.items()]
    return "".join(kept), count - sum(letters(piece).count(tally) for piece in pieces.values())


def _cues_in(text: bytes, cues: frozenset[bytes]) -> Iterator[bytes]:
    """One pass that cuts the text into fours rules out most cues, which would cost a pass each."""
    present = _fours(text)
    for cue, cuts in _cuts(cues):
        if any(map(present.issuperset, cuts)) and cue in text:
            yield cue


@functools.cache
def _cuts(cues: frozenset[bytes]) -> list[tuple[bytes, list[frozenset[int]]]]:
    """The four ways in which each cue can be cut, depending on where it starts."""
    return [(cue, [_fours(cue[start:]) for start in range(4)]) for cue in cues]


def _fours(text: bytes) -> frozenset[int]:
    return frozenset(memoryview(text)[: len(text) // 4 * 4].cast("I"))


def _around(pieces: dict[int, str], centres: set[int]) -> dict[int, str]:
    return {at: piece for at, piece in pieces.items() if centres & {at - 1, at, at + 1}}


def _pieces(chunks: Iterable[str], size: int) -> Iterator[str]:
    """Splits text into pieces, at the end of a line where there is one."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while len(text) - start >= size:
            end = text.rfind("\n", start + size // 2, start + size) + 1 or start + size
            yield text[start:end]
            start = end
        rest = text[start:]
    yield rest
