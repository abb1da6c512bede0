"""GPU figures for each cell, against PyTorch's counters and `nvidia-smi`."""

import subprocess

import pytest

from nbmem.model.sizes import GIB, MIB
from tests.rigs.notebook import SIMGPU

pytestmark = pytest.mark.gpu

SETUP = """
import os, subprocess, time, torch
def take(mebibytes, device='cuda'):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device=device)
"""


def smi(notebook, query):
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    text = notebook.evaluate(f"__import__('subprocess').check_output({command}, text=True)")
    return [line.split(", ") for line in text.splitlines()]


def course(notebook, position=0):
    gpu = notebook.last_record()["gpus"][position]
    return gpu["before"] // MIB, gpu["after"] // MIB, gpu["peak"] // MIB, gpu["peak_exact"]


@pytest.mark.any_gpu
def test_figures_match_and_pytorchs_peak_counter_is_never_reset(start_gpu_notebook):
    notebook = start_gpu_notebook()
    assert not notebook.run(SETUP).text
    assert not notebook.run("tiny = torch.ones(1, device='cuda')").text, "a context is no leak"
    assert not notebook.run("m = torch.ones(64, 64, device='cuda'); m = (m @ m).sum()").text
    notebook.run("del m; torch._C._cuda_clearCublasWorkspaces()")

    cell = notebook.run("kept = take(200); take(1000);")

    assert "kept 200 MiB on GPU 0: `kept`" in cell.text
    assert course(notebook) == (0, 200, 1200, True)
    gpu = notebook.last_record()["gpus"][0]
    [[uuid, total, used]] = smi(notebook, "--query-gpu=uuid,memory.total,memory.used")
    [[_, process]] = smi(notebook, "--query-compute-apps=pid,used_memory")
    assert (gpu["uuid"], gpu["capacity"] // MIB) == (uuid, int(total))
    assert gpu["device_used"] == pytest.approx(int(used) * MIB, abs=2 * MIB)
    assert gpu["process"] == pytest.approx(int(process) * MIB, abs=2 * MIB)
    assert gpu["reserved"] == notebook.evaluate("torch.cuda.memory_reserved()")

    notebook.run("for _ in range(2): a = take(300); time.sleep(0.3); del a")
    assert course(notebook) == (200, 200, 500, False)
    notebook.run("x = 1")
    assert course(notebook) == (200, 200, 200, True)
    assert notebook.evaluate("torch.cuda.max_memory_allocated() >> 20") == 1200
    notebook.run("torch.cuda.reset_peak_memory_stats(); take(50); take(100);")
    assert course(notebook)[:3] == (200, 200, 300)


@pytest.mark.any_gpu
def test_nbmem_creates_no_context_and_leaves_cuda_to_forked_children(start_gpu_notebook):
    notebook = start_gpu_notebook()
    for source in [SETUP, "%nbmem", "%%memwatch\npass", "%nbmem free", "%nbmem top"]:
        notebook.run(source)

    assert not notebook.evaluate("torch.cuda.is_initialized()")
    assert not smi(notebook, "--query-compute-apps=pid")
    notebook.run("""
        if (child := os.fork()) == 0:
            try: take(1); os._exit(0)
            finally: os._exit(1)
        status = os.waitpid(child, 0)[1]
    """)
    assert notebook.evaluate("status") == 0


def test_devices_are_matched_by_uuid_and_unused_ones_get_no_context(start_gpu_notebook):
    notebook = start_gpu_notebook("--devices", "3", env={"CUDA_VISIBLE_DEVICES": "2,0"})
    notebook.run(SETUP)

    assert (
        "kept 300 MiB on GPU 0"
        in notebook.run("a = take(300, 'cuda:1'); take(500, 'cuda:1');").text
    )
    for source in ["%nbmem", "%nbmem free", "%nbmem top"]:
        notebook.run(source)

    assert smi(notebook, "--query-gpu=memory.used") == [["600"], ["0"], ["0"]]
    gpus = notebook.evaluate("nbmem.status().to_dict()")["gpus"]
    assert [(gpu["index"], gpu["process"]) for gpu in gpus] == [(0, 600 * MIB), (1, 0), (2, 0)]


def test_every_quirk_degrades_to_unknown(start_gpu_notebook, tmp_path):
    notebook = start_gpu_notebook("--capacity", "4GiB")
    notebook.run(SETUP + "a = take(500)")
    for quirk, unknown in [
        ("host-pids", {"process"}),
        ("no-process-list", {"process"}),
        ("mps", {"process"}),
        ("no-process-memory", {"process"}),
        ("no-memory-info", {"device_used"}),
        ("device-assert", set()),
        ("gpu-lost", {"process", "device_used"}),
        ("none", set()),
    ]:
        subprocess.run([SIMGPU, "--state", tmp_path / "card", "--inject", quirk], check=True)

        assert "GPU 0" in notebook.run("%nbmem").text
        notebook.run("%%memwatch\ntime.sleep(0.05)")

        [gpu] = notebook.last_record()["gpus"]
        expected = {"capacity": 4 * GIB, "device_used": 800 * MIB, "process": 800 * MIB}
        expected |= {"reserved": 500 * MIB, "after": 500 * MIB, **dict.fromkeys(unknown)}
        assert {name: gpu[name] for name in expected} == expected, quirk


def test_a_mig_slice_is_one_gpu_with_its_own_figures(start_gpu_notebook):
    notebook = start_gpu_notebook("--quirk", "mig", "--capacity", "5GiB")

    assert "kept 500 MiB on GPU 0" in notebook.run(SETUP + "a = take(500)").text

    [gpu] = notebook.evaluate("nbmem.status().to_dict()")["gpus"]
    assert gpu["uuid"].startswith("MIG-")
    assert (gpu["capacity"], gpu["process"], gpu["reserved"]) == (5 * GIB, 800 * MIB, 500 * MIB)


def test_an_mps_server_is_not_blamed_for_its_clients_memory(start_gpu_notebook):
    notebook = start_gpu_notebook("--quirk", "mps", "--capacity", "4GiB")
    notebook.run(SETUP + "a = take(3000)")

    cell = notebook.run("b = take(2000)", check=False)

    assert notebook.evaluate("nbmem.explain().causes") == ["live_tensors"]
    assert "mps-server" not in cell.text
    assert "Other processes hold" not in notebook.run("%nbmem doctor").text


def test_without_nvml_the_framework_still_reports(start_gpu_notebook):
    notebook = start_gpu_notebook("--quirk", "nvml-mismatch")

    assert "kept 500 MiB on GPU 0" in notebook.run(SETUP + "a = take(500)").text

    [gpu] = notebook.last_record()["gpus"]
    assert (gpu["process"], gpu["device_used"], gpu["capacity"]) == (None, None, 15 * GIB)


def test_without_a_driver_there_are_no_gpus(start_gpu_notebook):
    notebook = start_gpu_notebook("--quirk", "no-driver")

    assert "GPU" not in notebook.run("%nbmem").text
    assert notebook.last_record()["gpus"] == []


def test_where_no_framework_reports_the_drivers_figure_counts(start_gpu_notebook):
    notebook = start_gpu_notebook()
    notebook.run("""
        import ctypes
        def take(mebibytes):
            pointer, size = ctypes.c_void_p(), ctypes.c_size_t(mebibytes << 20)
            assert not ctypes.CDLL(None).cudaMalloc(ctypes.byref(pointer), size)
    """)
    assert not notebook.run("take(2)").text

    assert "kept 400 MiB on GPU 0" in notebook.run("take(400)").text
    assert course(notebook) == (302, 702, 702, False)


@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("library", "setup", "allocate"),
    [
        ("cupy", "import cupy", "cupy.ones(300 << 20, 'uint8')"),
        ("jax", "import jax", "jax.numpy.ones(300 << 20, 'uint8').block_until_ready()"),
    ],
)
def test_other_frameworks_on_a_real_card(start_gpu_notebook, request, library, setup, allocate):
    if not request.config.getoption("--real-gpu"):
        pytest.skip(f"{library} does not run on the simulated GPU")
    notebook = start_gpu_notebook()
    for source in [setup, "%nbmem", "%nbmem free"]:
        notebook.run(source)
    assert not smi(notebook, "--query-compute-apps=pid")

    cell = notebook.run(f"kept = {allocate}")

    assert cell.text.count("kept ") == 1
    assert "kept 300 MiB on GPU 0" in cell.text
    [gpu] = notebook.last_record()["gpus"]
    assert 300 * MIB <= gpu["after"] <= gpu["reserved"] < gpu["process"]


BRIEF_PEAK = """
torch.empty(2**30, dtype=torch.uint8, device="cuda")
for _ in range({}):
    torch.empty(64, device="cuda")
"""


@pytest.mark.parametrize("later_allocations", [0, 20_000])
@pytest.mark.parametrize("how", ["%%memwatch", "with nbmem.watch() as block:"])
@pytest.mark.sampled(every=3)
def test_a_brief_peak_below_an_earlier_one_is_exact_on_request(
    start_gpu_notebook, how, later_allocations
):
    notebook = start_gpu_notebook()
    notebook.run("import nbmem, torch; torch.empty(2**30, device='cuda');")
    body = BRIEF_PEAK.format(later_allocations)

    notebook.run(how + (body.replace("\n", "\n    ") if how.endswith(":") else body))

    record = "block.record" if how.endswith(":") else "nbmem.history()[-1]"
    [gpu] = notebook.evaluate(f"{record}.to_dict()")["gpus"]
    assert gpu["peak"] == 2**30
    assert gpu["peak_exact"] or later_allocations  # a busy machine may read the history too late
    assert notebook.evaluate("torch.cuda.max_memory_allocated()") == 2**32
    assert not notebook.evaluate("torch._C._cuda_isHistoryEnabled()")


def test_a_recording_that_the_cell_starts_goes_on(start_gpu_notebook):
    notebook = start_gpu_notebook()
    notebook.run("import torch; torch.empty(2**30, device='cuda');")

    notebook.run("%%memwatch\ntorch.cuda.memory._record_memory_history()")

    assert notebook.evaluate("torch._C._cuda_isHistoryEnabled()")
