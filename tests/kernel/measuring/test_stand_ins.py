"""Libraries that cannot run on the simulated GPU, as stand-ins that have their documented calls."""

import sys
from types import SimpleNamespace

import pytest

from nbmem.diagnosis.gpu_causes.ranking import rank_causes
from nbmem.diagnosis.oom.gpu_failure import reconstruct
from nbmem.frameworks import jax, pytorch
from nbmem.model.gpus import Device, DriverReading, GpuProcess, PoolReading, combine
from nbmem.model.message import Message
from nbmem.model.sizes import GIB, MIB

RMM = """
import ctypes, types
_cuda = ctypes.CDLL("libcuda.so.1")
class DeviceBuffer:
    __slots__ = ("ptr", "size")
    def __init__(self, size):
        pointer = ctypes.c_void_p()
        assert _cuda.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
        self.ptr, self.size = pointer.value, size
        _counts.current_bytes = _counts.peak_bytes = _counts.current_bytes + size
_counts = types.SimpleNamespace(current_bytes=0, peak_bytes=0)
_resource = types.SimpleNamespace()
mr = types.SimpleNamespace(get_per_device_resource=lambda ordinal: _resource)
def enable_statistics(): _resource.allocation_counts = _counts
"""


@pytest.mark.gpu
@pytest.mark.parametrize("statistics", ["", "rmm.enable_statistics()"])
def test_rmm_buffers_are_flagged_and_named(start_gpu_notebook, tmp_path, statistics):
    (tmp_path / "rmm.py").write_text(RMM)
    notebook = start_gpu_notebook()
    notebook.run(f"import rmm, time; {statistics}\nfirst = rmm.DeviceBuffer(1); time.sleep(0.3)")

    cell = notebook.run("frame = {'a': rmm.DeviceBuffer(600 << 20)}; time.sleep(0.3)")

    assert "kept 600 MiB on GPU 0: `frame`" in cell.text
    assert notebook.evaluate("nbmem.top()[0].gpu") == 600 * MIB


def test_jax_is_held_to_its_own_limit(monkeypatch):
    stats = {"num_allocs": 1, "bytes_in_use": 11 * GIB, "pool_bytes": 12 * GIB}
    stats["bytes_limit"] = 12 * GIB
    device = SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_default_backend=1))
    cards = [DriverReading(0, capacity=16 * GIB, free=3 * GIB, process=13 * GIB)]

    [pool] = jax.read_pools(SimpleNamespace(local_devices=lambda: [device]))
    failure = reconstruct(
        Message("gpu_oom", "jax", {"requested": 2 * GIB}), pool, [], cards, 1, False
    )

    assert combine(cards, [pool])[0].room == GIB
    assert rank_causes(failure)[0] == "process_limit"


def test_tensorflows_pool_is_its_own_where_the_pids_are_the_hosts():
    listed = (GpuProcess(3_000_001, 14 * GIB), GpuProcess(3_000_002, GIB))
    card = DriverReading(0, capacity=16 * GIB, used=15 * GIB, free=GIB, processes=listed)
    pool = PoolReading("tensorflow", Device("cuda", 0, index_hint=0), GIB // 2, None, 13 * GIB)
    message = Message("gpu_oom", "tensorflow", {"requested": 2 * GIB})

    failure = reconstruct(message, pool, [], [card], 1, False)

    assert failure.neighbours == listed[1:]
    assert "other_processes" not in rank_causes(failure)


def test_an_xpu_without_statistics_has_no_reading():
    xpu = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1)

    assert pytorch.read_pools(SimpleNamespace(xpu=xpu)) == []
