"""Carries out the guard's decisions: signals the kernel, lowers `RLIMIT_DATA` briefly, and kills
runaway workers."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from nbmem.model.guard import WorkerKill
from nbmem.model.readings import Headroom
from nbmem.model.sizes import MIB
from nbmem.system.backends import is_running
from nbmem.system.files import ROOT, read_figures
from nbmem.watchdog.guard_policy import CellGuard
from nbmem.watchdog.protocol import GUARD_SIGNAL, WAKE, Channel, Raised
from nbmem.watchdog.workers import WorkerSizes

_CLAMP_SECONDS = 2.0
# A clamp's odd bytes, by which the allocator hook tells it from a limit of the user's.
CLAMP_MARK = 0x6E626
# A worker is killed for this much growth beyond a line. Starting Python takes about 10 MiB, so only
# a real shortage justifies the lower figure.
_GROWTH_WHEN_SHORT, _GROWTH_OTHERWISE = 8 * MIB, 32 * MIB
_QUIET_SECONDS = 1.0


@dataclass
class _Strike:
    """What is followed up after a strike, until the cell's workers have stopped growing."""

    guard: CellGuard
    execution_count: int | None
    older_workers: Collection[int] | None
    """Those that the cell did not start. None once another cell has begun."""
    grew_at: float
    floors: dict[int, int] = field(default_factory=dict)
    """For each of the cell's workers, its least size since the line was crossed."""
    peaks: dict[int, int] = field(default_factory=dict)
    was_heard: bool = False


class Enforcer:
    def __init__(
        self,
        pid: int,
        urgent: Channel,
        workers: WorkerSizes,
        record: Callable[[WorkerKill], None],
        bell: Channel | None = None,
    ) -> None:
        self._bell = bell
        self._pid = pid
        self._urgent = urgent
        self._workers = workers
        self._record = record
        self._is_unhandled = False
        self._clamp: tuple[float, tuple[int, int]] | None = None
        self._strike: _Strike | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._clamp or self._strike)

    def signal_kernel(self) -> None:
        """Signals the kernel. Linux prefers its main thread."""
        if self._bell:
            self._bell.send_raw(WAKE)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, GUARD_SIGNAL)

    def raise_alarm(
        self,
        raised: Raised,
        guard: CellGuard,
        execution_count: int | None,
        older_workers: Collection[int],
    ) -> None:
        if raised.alarm.strike:
            self._is_unhandled = True
            if self._strike is None or self._strike.older_workers is None:
                earlier = self._strike.floors if self._strike else {}
                self._strike = _Strike(guard, execution_count, older_workers, raised.at, earlier)
        self._urgent.send(raised)
        self.signal_kernel()

    def on_heard(self) -> None:
        if self._strike:
            self._strike.was_heard = True
        self.on_handled()

    def on_handled(self) -> None:
        self._is_unhandled = False
        self.release_clamp()

    def on_new_cell(self, guard: CellGuard) -> None:
        """Applies the new cell's limits. Its workers are not blamed for an earlier stop."""
        if self._strike:
            self._strike.guard, self._strike.older_workers = guard, None
        self.on_handled()

    def follow_up(self, now: float, own: int, room: Headroom, may_clamp: bool) -> None:
        margin = self._strike.guard.margin if self._strike else 0
        # Once the kernel has heard, the long call may be a clean-up, or IPython's traceback.
        last_resort = margin // (4 if self._strike and self._strike.was_heard else 2)
        if self._clamp and (now > self._clamp[0] or room.available > margin):
            self.on_handled()
        elif self._is_unhandled and may_clamp and not self._clamp and room.available < last_resort:
            self._apply_clamp(now, slack=margin // 8)
        if self._strike:
            self._kill_growing_workers(self._strike, now, own, room)
            if now > self._strike.grew_at + _QUIET_SECONDS and not self._is_unhandled:
                self._strike = None

    def _kill_growing_workers(self, strike: _Strike, now: float, own: int, room: Headroom) -> None:
        sizes = self._workers.anonymous_sizes
        # A pool replaces the workers it loses, so those born after the strike are suspects too.
        born = () if strike.older_workers is None else sizes.keys() - strike.older_workers
        is_short = room.available < strike.guard.margin
        is_over = strike.guard.distance(own, room) < 0
        for pid in {*born, *strike.floors} & sizes.keys():
            size = sizes[pid]
            if size > strike.peaks.setdefault(pid, size) + MIB:
                strike.peaks[pid], strike.grew_at = size, now
            floor = strike.floors[pid] = (
                min(size, strike.floors.get(pid, size)) if is_over else size
            )
            if size > floor + (_GROWTH_WHEN_SHORT if is_short else _GROWTH_OTHERWISE):
                strike.floors[pid] = size
                self._kill(WorkerKill(pid, self._workers.sizes[pid], strike.execution_count))

    def _kill(self, kill: WorkerKill) -> None:
        if is_running(kill.pid, self._workers.started[kill.pid]):
            with contextlib.suppress(OSError):
                os.kill(kill.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                self._urgent.send(kill)
                self._record(kill)

    def _apply_clamp(self, now: float, slack: int) -> None:
        """A loop in C never runs the signal handler, but it does see `malloc` fail.

        Some libraries abort instead, so this waits until the kill is all but certain. The slack
        is for the kernel's other threads.
        """
        if size := read_figures(ROOT / f"proc/{self._pid}/status", "VmData").get("VmData"):
            import resource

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
