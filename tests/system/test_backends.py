"""The back ends for macOS and Windows use only psutil, so Linux can run them beside its own."""

import os
import subprocess
import sys

import pytest

from nbmem.model.sizes import MIB
from nbmem.system.backends import backend
from nbmem.system.backends.portable import MacOS, Windows

HOLD = "data = b'x' * (100 << 20); print(flush=True); input()"


@pytest.mark.parametrize("system", [backend, MacOS(), Windows()], ids=lambda b: type(b).__name__)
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
