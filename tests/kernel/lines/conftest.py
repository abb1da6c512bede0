"""One kernel serves all the tests that leave it as they found it."""

import pytest

from tests.rigs.notebook import Notebook

SETUP = """
import asyncio, signal, sys, threading, time, weakref
import numpy as np
def block(mib):
    return np.ones(mib << 20, "u1")
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("lines"))
    yield notebook
    notebook.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reset -f")
    shared_kernel.run("%nbmem free")  # or else a new block may reuse pages that are still resident
    shared_kernel.run(SETUP)
    return shared_kernel
