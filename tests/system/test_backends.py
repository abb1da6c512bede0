"""Linux, and macOS on composed readings. Windows is in tests/windows."""

import os
import struct
import subprocess
import sys

import psutil
import pytest

from nbmem.model.sizes import MIB
from nbmem.system import workers
from nbmem.system.backends import backend
from nbmem.system.backends.macos import MacOS

HOLD = "data = b'x' * (100 << 20); print(flush=True); input()"


@pytest.mark.parametrize(
    "system", [backend, MacOS(lambda pid: None)], ids=lambda b: type(b).__name__
)
def test_a_process_is_followed_through_its_life(system):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as child:
        child.stdout.readline()
        reader = system.open_process(child.pid)

        assert 100 * MIB < reader.read().resident < 120 * MIB
        assert 100 * MIB < system.anonymous_size(child.pid) < 120 * MIB
        assert system.read_stat(child.pid).parent == os.getpid()
        assert child.pid in system.all_pids()
        child.communicate(b"\n")

    assert reader.read() is None
    assert system.read_stat(child.pid) is None
    reader.close()


def usage_of(resident, footprint, lifetime_peak):
    """`rusage_info_v4`: a UUID and 35 counters."""
    counters = [0] * 35
    counters[6], counters[7], counters[28] = resident, footprint, lifetime_peak
    return struct.pack("16x35Q", *counters)


def test_on_macos_compressed_memory_counts_and_the_peak_is_the_footprints():
    system = MacOS(lambda pid: usage_of(200 * MIB, 900 * MIB, 1500 * MIB))

    memory = system.open_process(os.getpid()).read()

    assert (memory.resident, memory.committed, memory.peak) == (900 * MIB, 900 * MIB, 1500 * MIB)
    assert system.host_room().limit == psutil.virtual_memory().total


def test_on_macos_a_worker_counts_by_its_footprint(monkeypatch):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(workers, "backend", MacOS(lambda pid: usage_of(0, 300 * MIB, 0)))
    monkeypatch.setattr(workers, "_rollup", lambda pid: {})
    monkeypatch.setattr(psutil.Process, "memory_full_info", denied)

    assert workers.measure_shares(os.getppid(), [os.getpid()])[os.getpid()].added == 300 * MIB


@pytest.mark.parametrize(("is_gvisor", "code"), [(False, 0), (True, None)])
def test_an_exit_status_of_0_is_unknown_under_gvisor(monkeypatch, is_gvisor, code):
    with subprocess.Popen([sys.executable, "-c", "pass"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(os.path, "exists", lambda path: not is_gvisor)

        ending = backend.read_exit(child.pid, backend.read_stat(child.pid).started, None)

    assert ending == (None, code)
