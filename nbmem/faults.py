"""Stops a fault in nbmem from failing the user's cell, and keeps its traceback."""

import itertools
import os
import sys
import traceback

unrecorded: list[dict[str, str]] = []
"""Each fault's activity and traceback, until the hooks put them in the journal."""

_reported: set[str] = set()


class FaultBoundary:
    """Swallows any exception but a signal's, and reports the first for each activity."""

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if isinstance(error, Exception) and not is_from_signal_handler(error):
            report(self._activity, error)
            return True
        return False


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether the user's handler raised it while nbmem happened to run, as an alarm's timeout.

    Its class does not tell: `TimeoutError` is an `OSError`. But a handler, of whatever kind, is
    called with the frame that it interrupts.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for interrupted, frame in itertools.pairwise(frames):
        if not frame.f_globals.get("__name__", "").startswith("nbmem."):
            for value in frame.f_locals.values():
                last = value[-1] if type(value) is tuple and value else value  # of `*args`
                if last is interrupted:
                    return True
    return False


def report(activity: str, problem: Exception | str) -> None:
    """Prints one line, once. With `NBMEM_DEBUG=1`, prints the traceback too, every time."""
    is_debugging = os.environ.get("NBMEM_DEBUG", "0") not in ("", "0")
    if activity in _reported and (isinstance(problem, str) or not is_debugging):
        return
    if isinstance(problem, Exception):
        details = "".join(traceback.format_exception(problem))
        problem = f"{type(problem).__name__}: {problem}".partition("\n")[0]
    else:
        details = f"{problem}\n"
    if activity not in _reported:
        _reported.add(activity)
        unrecorded.append({"activity": activity, "traceback": details})
    print(
        f"nbmem hit a fault while {activity} ({problem}). "
        "Your code is not affected, and nbmem goes on with what still works.",
        file=sys.stderr,
    )
    sys.stderr.write(details if is_debugging else "")
