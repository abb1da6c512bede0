"""Errors raised by the installed libraries themselves, so that a changed wording shows here."""

import subprocess
import sys
import traceback

import pytest

from nbmem.inquiry.explain_text import explain_text
from nbmem.model.sizes import GIB, MIB
from tests.log_parsers.cases import codes
from tests.rigs.notebook import SIMGPU

PETABYTE = 1 << 50


@pytest.mark.parametrize(
    ("library", "allocate"),
    [
        ("numpy", lambda numpy: numpy.empty(PETABYTE, "uint8")),
        ("pyarrow", lambda pyarrow: pyarrow.allocate_buffer(PETABYTE)),
    ],
)
def test_a_refused_array(library, allocate):
    with pytest.raises(MemoryError) as caught:
        allocate(pytest.importorskip(library))

    explanation = explain_text("".join(traceback.format_exception(caught.value)))

    assert (explanation.kind, explanation.origin) == ("host_oom", library)
    assert explanation.facts == {"requested": PETABYTE}


PROGRAM = """
import torch, traceback
def fail(size, device="cuda"):
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:
        print(traceback.format_exc(), end="\\0")
GIB = 1 << 30
fail(1 << 50, "cpu")
fail(20 * GIB)
held = [torch.empty(GIB, dtype=torch.uint8, device="cuda") for _ in range(3)]
fail(GIB)
del held[1:]
torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction(0.3)
fail(GIB)
"""


@pytest.mark.gpu
def test_pytorchs_own_messages():
    command = [SIMGPU, "--capacity", "4GiB", "--", sys.executable, "-c", PROGRAM]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    on_cpu, too_large, full, limited = map(explain_text, printed.split("\0")[:4])

    assert (on_cpu.kind, on_cpu.facts) == ("host_oom", {"requested": PETABYTE})
    assert too_large.causes == ("request_too_large",)
    assert codes(full) == ["live-tensors"]
    assert (full.facts["allocated"], full.facts["free"]) == (3 * GIB, GIB - 300 * MIB)
    assert limited.causes[0] == "process_limit"
