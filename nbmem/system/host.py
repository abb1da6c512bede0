"""The machine as a whole, for the doctor. `root` lets a recorded tree stand in for `/`."""

import mmap
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from nbmem.model.machine import HostMemory, Paging, SharedMemory
from nbmem.model.sizes import MIB
from nbmem.system.files import read_figures, read_number, read_text

_PAGE = mmap.PAGESIZE
_PAGING_SECONDS = 0.4
_KERNEL_LOG_RECORD = re.compile(r"^\d+,\d+,(\d+),[^;]*;(.*)$", re.MULTILINE)


def read_memory(root: Path) -> HostMemory:
    info = read_figures(root / "proc/meminfo")
    if "MemTotal" in info:
        return HostMemory.from_meminfo(info)
    import psutil

    ram = psutil.virtual_memory()
    try:
        swap = psutil.swap_memory()
    except RuntimeError:  # Windows' performance counters can be turned off
        return HostMemory(ram.total, None, ram.available)
    return HostMemory(ram.total, None, ram.available, swap_total=swap.total, swap_used=swap.used)


def read_other_caches(root: Path) -> tuple[tuple[str, int], ...]:
    """RAM that meminfo does not count, but whose owners keep their own books."""

    def figure(path: Path, pattern: str) -> int:
        return sum(map(int, re.findall(pattern, read_text(path) or "", re.MULTILINE)))

    zram = root.glob("sys/block/zram*/mm_stat")
    sizes = {
        "ZFS's cache": figure(root / "proc/spl/kstat/zfs/arcstats", r"^size +\d+ +(\d+)"),
        "compressed swap": sum(figure(path, r"^ *\d+ +\d+ +(\d+)") for path in zram),
        # Since Linux 6.7 these can be an eighth of the RAM, just after much was freed.
        "free pages kept for each CPU": figure(root / "proc/zoneinfo", r"^ +count: +(\d+)") * _PAGE,
        "network buffers": figure(root / "proc/net/sockstat", r"^TCP:.* mem (\d+)") * _PAGE,
        # Pages that Tegra's allocator keeps for reuse, and gives up under pressure.
        "the GPU's spare pages": sum(read_figures(root / "proc/meminfo", "NvMapMemFree").values()),
    }
    return tuple((owner, size) for owner, size in sizes.items() if size >= MIB)


def read_shared_memory(root: Path) -> SharedMemory | None:
    try:
        space = os.statvfs(root / "dev/shm")
    except (OSError, AttributeError):
        return None
    used = (space.f_blocks - space.f_bfree) * space.f_frsize
    return SharedMemory(space.f_blocks * space.f_frsize, used) if space.f_blocks else None


def measure_paging(root: Path) -> Paging | None:
    """Takes a moment, since the OS keeps only running totals."""
    started, before = time.monotonic(), read_figures(root / "proc/vmstat", "pswpin", "pswpout")
    if len(before) < 2:
        return None
    time.sleep(_PAGING_SECONDS)
    after = before | read_figures(root / "proc/vmstat", "pswpin", "pswpout")
    seconds = time.monotonic() - started
    read, written = (round((after[n] - before[n]) * _PAGE / seconds) for n in ("pswpin", "pswpout"))
    stall = re.search(r"full avg10=([\d.]+)", read_text(root / "proc/pressure/memory") or "")
    return Paging(read, written, float(stall[1]) if stall else None)


def read_address_limit(root: Path) -> int | None:
    limit = re.search(r"Max address space +(\d+)", read_text(root / "proc/self/limits") or "")
    return int(limit[1]) if limit else None


def has_strict_overcommit(root: Path) -> bool:
    return read_number(root / "proc/sys/vm/overcommit_memory") == 2


def read_kernel_log(root: Path) -> list[tuple[float, str]] | None:
    """Each line with its age in seconds. Most systems let only root read it."""
    try:
        descriptor = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, AttributeError):
        return None
    records = []
    try:
        while True:
            try:
                record = os.read(descriptor, 1 << 16)
            except BrokenPipeError:  # a record was overwritten under us
                continue
            if not record:
                break
            records.append(record)
    except BlockingIOError:
        pass
    except OSError:
        return None
    finally:
        os.close(descriptor)
    now = float((read_text(root / "proc/uptime") or "0").split()[0])
    found = _KERNEL_LOG_RECORD.findall(b"".join(records).decode(errors="replace"))
    return [(max(0, now - int(microseconds) / 1e6), line) for microseconds, line in found]


def name_environment(root: Path, environ: Mapping[str, str]) -> tuple[str, ...]:
    """What this runs inside of. Only whether a variable is set is used, never its value."""
    version = read_text(root / "proc/version") or ""
    is_kaggle = "KAGGLE_KERNEL_RUN_TYPE" in environ  # its image is Colab's
    signs = {
        "Colab": "COLAB_RELEASE_TAG" in environ and not is_kaggle,
        "Kaggle": is_kaggle,
        "JupyterHub": "JUPYTERHUB_USER" in environ,
        "Slurm": "SLURM_JOB_ID" in environ,
        "Kubernetes": "KUBERNETES_SERVICE_HOST" in environ,
        "a container": any((root / file).exists() for file in (".dockerenv", "run/.containerenv")),
        "WSL": "microsoft" in version.lower(),
        # It reports one fixed kernel build.
        "gVisor": "gvisor" in version.lower() or "Sun Jan 10 15:06:54 PST 2016" in version,
    }
    return tuple(name for name, is_here in signs.items() if is_here)
