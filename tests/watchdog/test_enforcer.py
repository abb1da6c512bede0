"""Which workers the enforcer kills, with real processes and made-up sizes."""

import os
import socket
import subprocess
from types import SimpleNamespace

import pytest

from nbmem.model.guard import WorkerKill
from nbmem.model.readings import Headroom
from nbmem.model.sizes import GIB, MIB
from nbmem.system.backends import backend
from nbmem.watchdog.enforcer import CLAMP_MARK, Enforcer
from nbmem.watchdog.guard_policy import CellGuard
from nbmem.watchdog.protocol import Channel, Raised

LIMIT = 8 * GIB


class Scene:
    """A kernel of 1 GiB whose cell has a `--limit` of 100 MiB."""

    def __init__(self):
        self.processes, self.recorded, self.now, self.kernel_size = [], [], 0.0, GIB
        self.kernel = self.start_process()
        self.tree = SimpleNamespace(sizes={}, anonymous_sizes={}, started={})
        near, far = socket.socketpair()
        self.told = Channel(far)
        self.enforcer = Enforcer(self.kernel.pid, Channel(near), self.tree, self.recorded.append)
        self.begin_cell(100 * MIB)

    @property
    def own(self):
        return self.kernel_size + sum(self.tree.sizes.values())

    @property
    def room(self):
        return Headroom(LIMIT, "host", LIMIT - self.own)

    def start_process(self):
        self.processes.append(subprocess.Popen(["sleep", "60"]))
        return self.processes[-1]

    def start_worker(self):
        worker = self.start_process()
        self.tree.started[worker.pid] = backend.read_stat(worker.pid).started
        self.tree.sizes[worker.pid] = self.tree.anonymous_sizes[worker.pid] = 0
        return worker

    def begin_cell(self, bound=None):
        self.older = set(self.tree.started)
        self.guard = CellGuard("on", self.now, self.own, self.room)
        self.guard.bind(bound, self.own)
        self.enforcer.on_new_cell(self.guard)

    def beat(self, seconds=0.01, is_handled=True, may_clamp=True):
        self.now += seconds
        if alarm := self.guard.check(self.now, self.own, self.room):
            self.enforcer.raise_alarm(Raised(1, self.now, alarm), self.guard, 7, self.older)
            if is_handled:
                self.enforcer.on_handled()
        self.enforcer.follow_up(self.now, self.own, self.room, may_clamp)

    def grow(self, worker, size):
        """Returns whether it survives."""
        for _ in range(size // (4 * MIB)):
            self.tree.sizes[worker.pid] += 4 * MIB
            self.tree.anonymous_sizes[worker.pid] += 4 * MIB
            self.beat()
            if worker.pid in [kill.pid for kill in self.recorded]:
                del self.tree.sizes[worker.pid], self.tree.anonymous_sizes[worker.pid]
                return worker.wait() != -9
        return worker.poll() is None

    def strike(self):
        self.kernel_size += 120 * MIB
        self.beat()


@pytest.fixture
def scene():
    scene = Scene()
    yield scene
    for process in scene.processes:
        process.kill()
        process.wait()


def test_a_runaway_worker_is_killed_and_both_the_kernel_and_the_journal_are_told(scene):
    worker = scene.start_worker()

    assert not scene.grow(worker, 200 * MIB)

    kills = [message for message in scene.told.receive() if isinstance(message, WorkerKill)]
    assert kills == scene.recorded == [WorkerKill(worker.pid, 140 * MIB, 7)]


def test_the_second_runaway_is_killed_when_it_crosses_the_line_itself(scene):
    first, second = scene.start_worker(), scene.start_worker()
    scene.grow(first, 200 * MIB)

    assert scene.grow(second, 80 * MIB)
    assert not scene.grow(second, 80 * MIB)


def test_a_worker_of_an_earlier_cell_is_never_killed(scene):
    worker = scene.start_worker()
    scene.begin_cell(100 * MIB)

    assert scene.grow(worker, 400 * MIB)


def test_a_limit_ends_with_its_cell(scene):
    worker = scene.start_worker()
    scene.strike()
    scene.begin_cell()

    assert scene.grow(worker, 400 * MIB)


def test_a_strike_ends_once_the_workers_are_quiet(scene):
    scene.start_worker()
    scene.strike()
    assert scene.enforcer.is_busy

    scene.beat(seconds=1.1)

    assert not scene.enforcer.is_busy


def test_workers_may_grow_again_once_memory_was_given_back(scene):
    worker = scene.start_worker()
    scene.strike()
    scene.kernel_size = GIB

    assert scene.grow(worker, 80 * MIB)


def test_inheriting_what_the_kernel_frees_is_not_growth(scene):
    worker = scene.start_worker()
    scene.strike()

    scene.tree.sizes[worker.pid] += 500 * MIB
    scene.beat()

    assert not scene.recorded


def test_a_runaway_is_followed_into_the_next_cell_while_ram_is_really_short(scene):
    scene.begin_cell()
    worker = scene.start_worker()
    scene.kernel_size = LIMIT - 300 * MIB
    scene.beat()
    scene.begin_cell()

    assert not scene.grow(worker, 200 * MIB)


@pytest.mark.parametrize("may_clamp", [True, False])
def test_the_clamp_comes_only_when_the_signal_goes_unhandled_and_is_lifted(scene, may_clamp):
    resource = pytest.importorskip("resource")
    usual = resource.prlimit(os.getpid(), resource.RLIMIT_DATA)
    scene.kernel_size = LIMIT - 100 * MIB

    scene.beat(is_handled=False, may_clamp=may_clamp)

    clamp = resource.prlimit(scene.kernel.pid, resource.RLIMIT_DATA)[0]
    assert (clamp % MIB == CLAMP_MARK) == may_clamp
    scene.enforcer.on_handled()
    assert resource.prlimit(scene.kernel.pid, resource.RLIMIT_DATA) == usual
