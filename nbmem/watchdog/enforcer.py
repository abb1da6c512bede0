"""The guard's hands: signals to the kernel, a brief clamp, and an end to runaway workers."""

import contextlib
import os
import signal
from collections.abc import Collection
from dataclasses import replace

from nbmem.model.guard import safety_margin
from nbmem.model.readings import Headroom
from nbmem.model.sizes import MIB
from nbmem.system.files import read_figures
from nbmem.system.process import is_running
from nbmem.watchdog.protocol import GUARD_SIGNAL, Channel, Raised
from nbmem.watchdog.tree import Tree

_CLAMP_SECONDS = 2.0
# A clamp's odd bytes, by which the allocator hook tells it from a limit of the user's.
CLAMP_MARK = 0x6E626
_WORKER_GROWTH = 8 * MIB


class Enforcer:
    def __init__(self, pid: int, urgent: Channel, tree: Tree) -> None:
        self._pid = pid
        self._urgent = urgent
        self._tree = tree
        self._is_unhandled = False
        self._clamp: tuple[float, tuple[int, int]] | None = None
        self._older_workers: Collection[int] | None = None
        self._suspects: dict[int, int] = {}
        self._last: Raised | None = None
        self._stopped = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._clamp or self._suspects)

    def signal_kernel(self) -> None:
        """Linux gives a process's signal to its main thread whenever that can take it."""
        if GUARD_SIGNAL:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, GUARD_SIGNAL)

    def raise_alarm(self, raised: Raised, older_workers: Collection[int]) -> None:
        if raised.alarm.strike:
            if self._last is None or self._last.serial != raised.serial:
                self._stopped = 0
            self._last = raised = self._with_stopped_workers(raised)
            self._older_workers, self._is_unhandled = older_workers, True
        self._urgent.send(raised)
        self.signal_kernel()

    def on_handled(self) -> None:
        self._is_unhandled = False
        self.release_clamp()

    def on_new_cell(self) -> None:
        """Workers that start from now on are not the stopped cell's."""
        self._older_workers = None
        self.on_handled()

    def follow_up(self, now: float, room: Headroom, margin: int) -> None:
        if self._last is None:
            return
        is_bound = self._last.alarm.reason == "bound"
        self._stop_growing_workers(is_bound or room.available < safety_margin(room.limit))
        if self._clamp and (now > self._clamp[0] or room.available > margin):
            self.on_handled()
        elif self._is_unhandled and not self._clamp and room.available < margin // 2:
            self._apply_clamp(now, slack=margin // 8)

    def _stop_growing_workers(self, is_short: bool) -> None:
        sizes = self._tree.sizes
        # A pool replaces the workers it loses, so those born after the stop are suspects too.
        born = [] if self._older_workers is None else sizes.keys() - self._older_workers
        watched = {*born, *self._suspects} & sizes.keys()
        self._suspects = {pid: min(sizes[pid], self._suspects.get(pid, 1 << 62)) for pid in watched}
        for pid, lowest in list(self._suspects.items()):
            if not is_short:
                self._suspects[pid] = sizes[pid]
            elif sizes[pid] > lowest + _WORKER_GROWTH and is_running(pid, self._tree.started[pid]):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
                self._suspects[pid] = sizes[pid]
                self._report_stopped_worker()

    def _report_stopped_worker(self) -> None:
        self._stopped += 1
        if self._last:
            self._urgent.send(self._with_stopped_workers(self._last))

    def _with_stopped_workers(self, raised: Raised) -> Raised:
        return raised._replace(alarm=replace(raised.alarm, stopped_workers=self._stopped))

    def _apply_clamp(self, now: float, slack: int) -> None:
        """A loop in C never runs the signal handler, but it does see `malloc` fail.

        Some libraries abort instead, so this waits until the kill is all but certain. The slack
        is for the kernel's other threads.
        """
        import resource

        size = read_figures(f"/proc/{self._pid}/status", "VmData").get("VmData")
        if size and hasattr(resource, "prlimit"):
            with contextlib.suppress(OSError, ValueError):
                usual = resource.prlimit(self._pid, resource.RLIMIT_DATA)
                clamp = (size + slack) // MIB * MIB + CLAMP_MARK
                resource.prlimit(self._pid, resource.RLIMIT_DATA, (clamp, usual[1]))
                self._clamp = (now + _CLAMP_SECONDS, usual)

    def release_clamp(self) -> None:
        if self._clamp:
            import resource

            with contextlib.suppress(OSError):
                resource.prlimit(self._pid, resource.RLIMIT_DATA, self._clamp[1])
            self._clamp = None
