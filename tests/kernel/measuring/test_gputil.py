"""GPUtil standing in where NVML will not load, behind an `nvidia-smi` that the test writes."""

import os

import pytest

from nbmem.model.sizes import MIB

pytest.importorskip("GPUtil")


@pytest.fixture
def start_with_smi(start_notebook, tmp_path):
    def start(script):
        tools = tmp_path / "tools"
        tools.mkdir()
        (tools / "pynvml.py").write_text("raise ImportError")
        (tools / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tools / "nvidia-smi").chmod(0o755)
        return start_notebook(
            env={"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(tools)}
        )

    return start


@pytest.mark.parametrize(("used", "expected"), [("700", 700 * MIB), ("[N/A]", None)])
def test_gputil_gives_the_cards_figures_and_stays_out_of_the_kernel(start_with_smi, used, expected):
    notebook = start_with_smi(f"echo '0, GPU-ab, 0, 4096, {used}, 3396, 470, K80, 1, No, No, 40'")

    [gpu] = notebook.evaluate("nbmem.status().to_dict()")["gpus"]

    assert (gpu["capacity"], gpu["device_used"], gpu["process"]) == (4096 * MIB, expected, None)
    assert notebook.evaluate("'GPUtil' not in __import__('sys').modules")


def test_a_hung_driver_leaves_cells_running_and_the_watchdog_answering(start_with_smi):
    notebook = start_with_smi("sleep 600")

    notebook.run("import time; time.sleep(0.5)")

    record = notebook.last_record()
    assert record["gpus"] == []
    assert record["tree_peak"] >= record["ram"]["peak"]
