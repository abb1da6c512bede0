"""Kernels that several tests share, and the questions they all ask."""

import pytest

from tests.rigs.notebook import SIMGPU, Notebook


class Inspected(Notebook):
    def top(self):
        """By name, largest first."""
        return {h["name"]: h for h in self.evaluate("[h.to_dict() for h in nbmem.top()]")}

    def why(self, name):
        return {h["name"]: h for h in self.evaluate(f"[h.to_dict() for h in nbmem.why({name!r})]")}

    def free(self, arguments=""):
        return self.evaluate(f"nbmem.free({arguments}).to_dict()")

    def flag(self, code):
        """The last cell's finding of that code, or None."""
        return next((f for f in self.last_record()["findings"] if f["code"] == code), None)

    def start_afresh(self, imports):
        """Cheaper than a new kernel."""
        self.run("%reset -f")
        self.run("import sys; sys.modules.pop('helper', None); sys.last_value = None")
        self.run(imports)
        self.free("figures=True")
        return self


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    notebook = Inspected(tmp_path_factory.mktemp("kernel"))
    yield notebook
    notebook.close()


@pytest.fixture
def nb(shared_kernel):
    """A kernel with no variables, outputs or errors."""
    pytest.importorskip("numpy")
    return shared_kernel.start_afresh("import gc, sys, weakref; import numpy as np")


@pytest.fixture
def new_nb(tmp_path):
    notebook = Inspected(tmp_path)
    yield notebook
    notebook.close()


@pytest.fixture(scope="package")
def shared_gpu_kernel(tmp_path_factory, request):
    is_real = request.config.getoption("--real-gpu")
    launcher = [] if is_real else [SIMGPU, "--devices", "2", "--"]
    notebook = Inspected(tmp_path_factory.mktemp("gpu"), launcher=launcher)
    yield notebook
    notebook.close()


@pytest.fixture
def gpu_nb(shared_gpu_kernel):
    return shared_gpu_kernel.start_afresh("import gc, weakref, torch; from torch import nn")
