"""The asyncio tasks of a cell that awaits. They run with none of its frames on the stack."""

import asyncio
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_KERNELS = ("ipykernel", "tornado", "anyio", "zmq")


class GuardCancelled(asyncio.CancelledError):
    """Ends a task that swallowed `GuardMemoryError`. A `KeyboardInterrupt` would end the kernel."""


class CellTasks:
    """Tracks the asyncio tasks that a cell starts. Make it in the cell's task, before it runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._cell = asyncio.current_task(loop)
        self._older = weakref.WeakSet(asyncio.all_tasks(loop))

    def is_one_running(self) -> bool:
        return asyncio.current_task(self._loop) in self._started()

    def waiting_frames(self) -> Iterator[FrameType]:
        """Where each of them, and the cell itself, will go on."""
        for task in filter(None, [self._cell, *self._started()]):
            yield from [f for f in _await_chain(task) if _package(f) != "asyncio"][-1:]

    def cancel(self, with_cell: bool) -> None:
        for task in filter(None, [*self._started(), self._cell if with_cell else None]):
            self._loop.call_soon_threadsafe(task.cancel)

    def _started(self) -> list[asyncio.Task[Any]]:
        new = (task for task in asyncio.all_tasks(self._loop) if task not in self._older)
        return [task for task in new if _package(next(_await_chain(task), None)) not in _KERNELS]


def tasks_of_new_cell() -> CellTasks | None:
    try:
        return CellTasks(asyncio.get_running_loop())
    except RuntimeError:  # a terminal, whose loop starts later and ends with the cell
        return None


def _await_chain(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await


def _package(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__") if frame else "").partition(".")[0]
