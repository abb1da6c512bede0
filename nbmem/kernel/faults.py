"""The boundary at which a fault in nbmem stops, instead of failing the user's cell."""

import sys
from types import TracebackType

_reported: set[str] = set()


class FaultBoundary:
    """Swallows any exception but an interrupt, and reports the first for each activity."""

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            report(self._activity, f"{type(error).__name__}: {error}")
        return isinstance(error, Exception)


def report(activity: str, problem: str) -> None:
    if activity not in _reported:
        _reported.add(activity)
        problem = problem.partition("\n")[0]
        print(
            f"nbmem hit a fault while {activity} ({problem}). "
            "Your code is not affected, and nbmem goes on with what still works.",
            file=sys.stderr,
        )
