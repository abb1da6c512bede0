"""Asks one engine on a thread of its own, so that a slow or dead cluster holds up nothing."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from typing import Any, TypeVar

from nbmem import clusters
from nbmem.faults import FaultBoundary
from nbmem.model.clusters import Cluster, ClusterKind

T = TypeVar("T")

HOOK_SECONDS = 0.04
_BUSY_PAUSE, _IDLE_PAUSE = 0.25, 1.0
_STUCK_SECONDS = 2.0

_ASKING = FaultBoundary("asking a cluster")


class ClusterPoller:
    def __init__(
        self,
        kind: ClusterKind,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
        on_reading: Callable[[], None],
    ) -> None:
        self.engine = clusters.load(kind)
        self.is_slow = False
        """It has missed a hook's deadline, and has not answered in time since."""
        self._is_wanted, self._is_busy, self._on_reading = is_wanted, is_busy, on_reading
        self._latest: dict[str, Cluster] = {}
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._asked_at: float | None = None
        threading.Thread(target=self._run, name=f"nbmem {kind}", daemon=True).start()

    def stop(self) -> None:
        self._jobs.put(None)

    def latest(self) -> list[Cluster]:
        """Returns the last readings. Figures that have gone stale are unknown."""
        known = self.engine.known()
        return known if self._is_stuck() else [self._latest.get(c.name, c) for c in known]

    def ask(self, job: Callable[[], T]) -> "Future[T]":
        answer: Future[T] = Future()
        if self._is_stuck():
            answer.cancel()
        else:
            self._jobs.put((job, answer))
        return answer

    def wait(self, answer: "Future[T]", deadline: float) -> T | None:
        try:
            return None if answer.cancelled() else answer.result(deadline - time.monotonic())
        except TimeoutError:
            answer.cancel()
            self.is_slow = True
            return None

    def call(self, job: Callable[[], T], patience: float) -> T | None:
        return self.wait(self.ask(job), time.monotonic() + patience)

    def read(self, effort: clusters.Effort) -> list[Cluster]:
        """Runs on the poller's thread."""
        readings = self.engine.read(effort)
        self._latest = {cluster.name: cluster for cluster in readings}
        self._on_reading()
        return readings

    def _is_stuck(self) -> bool:
        asked_at = self._asked_at
        return asked_at is not None and time.monotonic() > asked_at + _STUCK_SECONDS

    def _run(self) -> None:
        while self._serve():
            self._asked_at = None

    def _serve(self) -> bool:
        """Does one job, and lets go of it: its keys and errors are the user's."""
        try:
            task = self._jobs.get(timeout=_BUSY_PAUSE if self._is_busy() else _IDLE_PAUSE)
        except queue.Empty:
            if not self._is_wanted():
                return True
            task = self._poll, Future()
        if task and task[1].set_running_or_notify_cancel():
            self._asked_at, result = time.monotonic(), None
            with _ASKING:
                result = task[0]()
            task[1].set_result(result)
        return task is not None

    def _poll(self) -> None:
        began = time.monotonic()
        self.read("poll")
        self.is_slow &= time.monotonic() > began + HOOK_SECONDS * 0.6
