"""What passes between the profiler and its source of events, which depends on the Python."""

from types import FrameType
from typing import Protocol


class Listener(Protocol):
    def follows(self, frame: FrameType) -> bool:
        """Whether this frame runs the notebook's code."""

    def on_line(self, frame: FrameType) -> bool:
        """False if events from this place are not wanted until `wake`. So for `on_exit`."""

    def on_exit(self, frame: FrameType, value: object) -> bool:
        """The frame returns, yields or fails."""

    def on_overhead(self, frame: FrameType, seconds: float) -> None:
        """Listening has slowed other code by about this much."""

    def on_statement_end(self) -> None:
        """Told during a nap, by a source that hears no lines then."""


class Source(Protocol):
    hears_rare_lines: bool
    """Whether lines that are not hot are still heard during a nap."""

    @property
    def may_nap(self) -> bool: ...

    def start(self, frame: FrameType) -> None:
        """`frame` and its callers are already running."""

    def nap(self, frame: FrameType) -> None: ...

    def wake(self, frame: FrameType | None) -> None: ...

    def stop(self) -> bool:
        """False if another tool took the events away meanwhile."""
