"""The machine's rules, on pasted readings: alone, and several together."""

import pytest

from nbmem.inquiry.explain_text import explain_text
from tests.log_parsers.cases import codes, text_of

KILL = (
    "[8812.{0}] **Out of memory**: Killed process {0} ({1}) total-vm:{2}kB, anon-rss:{3}kB, "
    "file-rss:51200kB, shmem-rss:0kB, UID:1000 pgtables:900kB oom_score_adj:0\n"
)
JETSON_KILL = """
[ 912.10] [ 5120] 1000 5120 3000000 70000 1500 9 393216 0 python3
[ 912.11] [ 5301] 1000 5301 200000 20 100 5 28000 0 gnome-shell
[ 912.12] Out of memory: Kill process 5120 (python3) score 200 or sacrifice child
[ 912.13] Killed process 5120 (python3) total-vm:12000000kB, anon-rss:0kB, file-rss:280000kB
"""
TEGRASTATS = "RAM {}/3964MB (lfb 80x4MB) SWAP 900/32768MB (cached 9MB) CPU [9%@102] GR3D_FREQ {}%\n"
CAFFE = "syncedmem.cpp:56] Check failed: error == cudaSuccess (2 vs. 0) out of memory\n"
SLABINFO = """
nfs_inode_cache 900000 900000 1032 3 1 : tunables 24 12 8 : slabdata 300000 300000 0
kmalloc-8192 40000 40000 8192 1 2 : tunables 8 4 0 : slabdata 40000 40000 0
nvidia_pte_cache {0} {0} 32 124 1 : tunables 120 60 8 : slabdata 42000 42000 0
"""
MEMINFO = """
MemTotal: 67108864 kB
MemFree: {} kB
Buffers: 100000 kB
Cached: 4000000 kB
AnonPages: 1000000 kB
Shmem: 10000 kB
SReclaimable: 500000 kB
SUnreclaim: 300000 kB
"""
SMI = """
| NVIDIA-SMI 550.54      Driver Version: 550.54      CUDA Version: 12.4 |
|   0  {name}       Off |   00000000:00:04.0 Off |      0 |
| N/A   50C    P0    60W /  300W |  {memory} |   9%   {mode} |
| Processes:                                              |
"""
PROCESS = "|    0   N/A  N/A   {}      C   /opt/conda/bin/python      {}MiB |\n"


def smi(*sizes, mode="Default"):
    table = SMI.format(name="Tesla V100", memory=f"{sum(sizes)}MiB / 16384MiB", mode=mode)
    return table + "".join(PROCESS.format(700 + i, size) for i, size in enumerate(sizes))


def finding(text, code):
    return next(str(f) for f in explain_text(text).findings if f.code == code)


def test_killed_workers_are_summed_and_the_gpu_is_cleared():
    log = "".join(KILL.format(pid, "python", 36 << 20, 5 << 20) for pid in (9120, 9188, 9251))
    log += KILL.format(611, "sshd", 9000, 900)
    text = "export PYTORCH_CUDA_ALLOC_CONF=heuristic\n" + log

    assert codes(explain_text(text)) == [
        "host-ram-not-gpu",
        "bad-allocator-setting",
        "virtual-size-is-harmless",
    ]
    words = finding(text, "host-ram-not-gpu")
    assert "3 `python` processes of 5.0 GiB each, 15.0 GiB in all" in words
    assert "look like workers" in words and "set_per_process_memory_fraction" in words


def test_victims_of_unlike_sizes_are_not_called_workers():
    log = KILL.format(100, "python", 9 << 20, 8 << 20) + KILL.format(101, "python", 9000, 900)

    assert "workers of one job" not in finding(log, "host-ram-not-gpu")


def test_a_cgroups_kill_names_its_limit():
    assert "its limit of 1.0 GiB" in finding(text_of("kernel-cgroup"), "host-ram-not-gpu")


def test_a_kill_on_a_jetson_is_not_cleared_by_a_small_resident_size():
    text = JETSON_KILL + TEGRASTATS.format(3700, 0) + TEGRASTATS.format(3800, 0)

    assert explain_text(text).kind == "oom_kill"
    assert "1.5 GiB more in swap" in finding(text, "host-ram-not-gpu")
    assert "does not clear the victim" in finding(text, "host-ram-not-gpu")
    assert "cannot be swapped" in finding(text, "unified-memory")
    assert "may not be on the GPU at all" in finding(text, "unified-memory")


@pytest.mark.parametrize(
    "row",
    [
        "[  77]  1000    77  2500000  900000  8000000  262144  0 python",
        "[  77]  1000    77  2500000  900000  899000  1000  0  8000000  262144  -500 python",
    ],
    ids=["Linux 5", "Linux 6.8"],
)
def test_swapped_pages_are_read_from_each_layout_of_the_task_table(row):
    text = f"[ 5.1] {row}\n" + KILL.format(77, "python", 10_000_000, 3_600_000)

    assert "1.0 GiB more in swap" in finding(text, "host-ram-not-gpu")


@pytest.mark.parametrize(
    "text",
    [
        "bytes needed: 41943040\nfree bytes: 3221225472\n" + CAFFE,
        CAFFE + TEGRASTATS.format(1200, 30),
        text_of("torch-cached-free-exceeds-request"),
    ],
    ids=["debug prints", "tegrastats", "PyTorch"],
)
def test_a_failure_with_memory_free_asks_for_the_probe(text):
    assert codes(explain_text(text))[0] == "failed-with-memory-free"
    assert "--probe" in finding(text, "failed-with-memory-free")


@pytest.mark.parametrize("reading", [TEGRASTATS.format(3800, 30), smi()], ids=["full", "too late"])
def test_a_failure_is_not_blamed_on_a_cap_without_evidence(reading):
    assert "failed-with-memory-free" not in codes(explain_text(CAFFE + reading))


def test_a_drivers_slab_cache_is_the_suspect_and_the_page_cache_is_not():
    text = SLABINFO.format(5_242_880)

    assert codes(explain_text(text)) == ["driver-holds-memory", "page-cache-is-free"]
    assert "an inference, it holds 20.0 GiB" in finding(text, "driver-holds-memory")
    assert "neither gc nor restarting" in finding(text, "driver-holds-memory")
    assert "driver-holds-memory" not in codes(explain_text(SLABINFO.format(5000)))


def test_ram_that_no_counter_has_is_reported():
    assert "29.8 GiB" in finding(MEMINFO.format(30_000_000), "driver-holds-memory")
    assert codes(explain_text(MEMINFO.format(61_000_000))) == []


@pytest.mark.parametrize(
    "owner", ["Hugetlb: 31000000 kB", "NvMapMemUsed: 31000000 kB"], ids=["huge pages", "Jetson"]
)
def test_ram_with_a_known_owner_is_not_blamed_on_a_driver(owner):
    assert "driver-holds-memory" not in codes(explain_text(MEMINFO.format(30_000_000) + owner))


def test_a_jetsons_meminfo_keeps_its_gpu_figure_beside_tegrastats():
    text = TEGRASTATS.format(1200, 0) + MEMINFO.format(30_000_000) + "NvMapMemUsed: 1048576 kB"

    assert "The GPU holds 1.0 GiB" in finding(text, "unified-memory")
    assert "0% in 1 of 1" in finding(text, "unified-memory")


def test_low_free_memory_is_excused_only_when_it_is_cache():
    table = "total used free shared buff/cache available\nMem: 16Gi {} 200Mi 1Mi {} {}"

    assert codes(explain_text(table.format("3Gi", "13Gi", "13Gi"))) == ["page-cache-is-free"]
    assert codes(explain_text(table.format("15Gi", "500Mi", "600Mi"))) == []


def test_virtual_size_is_harmless_unless_it_is_limited():
    assert codes(explain_text(text_of("top"))) == ["virtual-size-is-harmless"]
    assert codes(explain_text("ulimit -v 50000000\n" + text_of("top"))) == ["virtual-size-matters"]


def test_opencls_host_error_points_at_address_space():
    explanation = explain_text(text_of("pyopencl-host-no-cl-prefix"))

    assert "virtual-size-is-harmless" in codes(explanation)
    assert "ulimit -v" in str(explanation)


def test_a_shared_card_lists_who_holds_it_and_their_contexts():
    words = finding(smi(9000, 310, 310, 310, mode="E. Process"), "gpu-shared")

    assert "pid 700 (python) holds 8.8 GiB" in words
    assert "3 of them hold 310 MiB each" in words and "exclusive" in words


def test_one_process_on_a_card_is_presumably_the_authors():
    assert codes(explain_text(smi(15000))) == []


def test_gb10_is_known_by_its_name():
    text = SMI.format(name="NVIDIA GB10", memory="Not Supported", mode="Default")

    assert codes(explain_text(text)) == ["unified-memory"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:true", "with the capital"),
        ("os.environ['PYTORCH_ALLOC_CONF'] = 'max_split_size:128'", "mean `max_split_size_mb"),
        ('export PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb=64"', "mean `max_split_size_mb"),
        ("PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:8 python a.py", "20 or more"),
        ("RuntimeError: Unrecognized CachingAllocator option: heuristic", "does not exist"),
    ],
)
def test_a_setting_that_pytorch_would_reject(line, complaint):
    assert complaint in finding(line, "bad-allocator-setting")


def test_a_valid_setting_passes():
    value = "roundup_power2_divisions:[256:1,512:2,>:4], garbage_collection_threshold:0.8"

    assert codes(explain_text(f'export PYTORCH_CUDA_ALLOC_CONF="{value}"')) == []
