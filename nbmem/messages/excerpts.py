"""From a log of any length, the few stretches worth reading: in linear time and flat memory."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from nbmem.messages.cleaning import letters

_PIECE = 1 << 15  # characters; a message with its traceback, or a table, fits in one
_KEPT = 8  # pieces for each cue, from the end: a job's last error is the one that ended it
_OVERLAP = 100  # letters, so that a cue may straddle two pieces
_GAP = "\n[...]\n"
# Most cues contain one of these, so that most of a log is passed over after a few searches.
_STEMS = (b"outofmemory", b"alloc", b"kill", b"error", b"fail", b"memory")


def excerpt(chunks: Iterable[str], cues: Collection[bytes], tally: bytes) -> tuple[str, int]:
    """The stretches around each cue's last appearances, and how often `tally` is in the rest.

    The start and the end are always kept, so a short text comes back whole.
    """
    by_stem: dict[bytes, list[bytes]] = {}
    for cue in cues:
        by_stem.setdefault(next((stem for stem in _STEMS if stem in cue), b""), []).append(cue)
    seen_at = {cue: deque[int](maxlen=_KEPT) for cue in cues}
    pieces: dict[int, str] = {}
    count, tail, number = 0, b"", 0
    for number, piece in enumerate(_pieces(chunks)):
        pieces[number] = piece
        own = letters(piece)
        count += own.count(tally)
        searched, tail = tail + own, own[-_OVERLAP:]
        for stem, group in by_stem.items():
            if stem in searched:
                for cue in group:
                    if cue in searched:
                        seen_at[cue].append(number)
        if number % 32 == 0:
            pieces = _wanted(pieces, seen_at.values(), number)
    pieces = _wanted(pieces, seen_at.values(), number)
    kept = [piece if at - 1 in pieces or not at else _GAP + piece for at, piece in pieces.items()]
    return "".join(kept), count - sum(letters(piece).count(tally) for piece in pieces.values())


def _wanted(pieces: dict[int, str], hits: Iterable[deque[int]], last: int) -> dict[int, str]:
    centres = {0, last}.union(*hits)
    return {
        at: piece for at, piece in pieces.items() if not centres.isdisjoint((at - 1, at, at + 1))
    }


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut at the end of a line, where there is one."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while len(text) - start >= _PIECE:
            end = text.rfind("\n", start + _PIECE // 2, start + _PIECE) + 1 or start + _PIECE
            yield text[start:end]
            start = end
        rest = text[start:]
    yield rest
