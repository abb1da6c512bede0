"""Runs inside the guest, where RAM may really run out. Writes what each named scenario saw."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.rigs.notebook import KernelDied, Notebook, wait_until

MIB = 1 << 20

# Each is an import and a cell. ROOM is the RAM that is available when the cell starts.
RUNAWAYS = {
    "python loop": ("", "rows = []\nwhile True:\n    rows.append(b'x' * 500_000)"),
    "arrow loop": (
        "import pyarrow as pa",
        "rows = []\nwhile True:\n    rows.append(pa.repeat(1, 200_000))",
    ),
    "polars loop": (
        "import polars as pl",
        "rows = []\nwhile True:\n    rows.append(pl.int_range(200_000, eager=True))",
    ),
    "pytorch loop": (
        "import torch",
        "rows = []\nwhile True:\n    rows.append(torch.ones(400_000))",
    ),
    "huge ones": ("import numpy as np", "rows = np.ones(ROOM + 30 * 2**20, np.uint8)"),
    "huge bytes": ("", "rows = b'x' * (ROOM + 30 * 2**20)"),
    "one-hot": (
        "import numpy as np",
        "labels = np.zeros(ROOM // 7500, int)\nrows = np.eye(1000)[labels]",
    ),
    "doubling": (
        "import pandas as pd",
        "rows = pd.DataFrame({'a': range(10**5)})\nwhile True:\n    rows = pd.concat([rows, rows])",
    ),
    "cross merge": (
        "import pandas as pd",
        "side = pd.DataFrame({'key': 1, 'a': range(int((ROOM / 20) ** 0.5))})\n"
        "rows = side.merge(side, on='key')",
    ),
    "swallowing loop": (
        "",
        "rows = []\nwhile True:\n    try:\n        while True: rows.append(b'x' * 500_000)\n"
        "    except Exception:\n        pass",
    ),
    "loop in C": (
        # What it refills is mapped already, as after `%nbmem free`.
        "import itertools\nrows = [b'x' * (n + 100_000) for n in range(ROOM // 200_000)]\n"
        "last = rows[-1]; del rows; nbmem.free();",
        "rows = list(map(b'x'.__mul__, itertools.repeat(500_000)))",
    ),
    "growing workers": (
        "import multiprocessing, time\n"
        "def grow():\n"
        "    rows = []\n"
        "    while True: rows.append(b'x' * 500_000)",
        "rows = [multiprocessing.get_context('fork').Process(target=grow) for _ in range(2)]\n"
        "for worker in rows: worker.start()\n"
        "for worker in rows: worker.join()",
    ),
}

HARMLESS = {
    "80% of the limit": "len(b'x' * (int(RAM.limit * 0.8) - max(RAM.used, RAM.limit - ROOM)))",
    "page cache": (
        "with open('/var/tmp/big', 'wb') as file:\n"
        "    for _ in range(ROOM // 2**20 + 50): file.write(bytes(2**20))"
    ),
    "memory map": (
        "import mmap\n"
        "with open('/var/tmp/big') as file:\n"
        "    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as m: m[::4096]"
    ),
    "untouched zeros": "import numpy as np\nzeros = [np.zeros(ROOM // 2, 'u1') for _ in range(5)]",
    "address space": "import mmap\nreserved = mmap.mmap(-1, 2**40, mmap.MAP_PRIVATE, prot=0)",
    "256 threads": (
        "import threading, time\n"
        "for _ in range(256): threading.Thread(target=time.sleep, args=(3,)).start()"
    ),
}

# The OOM killer must choose the kernel, as it would beside a small server.
FIRST_TO_DIE = "open('/proc/self/oom_score_adj', 'w').write('500')"
# Without the trim, ROOM would leave out what malloc keeps of the scenario before.
TRIM = "import ctypes, nbmem; ctypes.CDLL(None).malloc_trim(0)"
MEASURE = f"{TRIM}; RAM = nbmem.status().ram; ROOM = RAM.available"

_notebook = None


def kernel(guard="on"):
    """One kernel serves for as long as it lives, since starting one takes long under emulation."""
    global _notebook
    if _notebook is None:
        folder = tempfile.mkdtemp()
        Path(folder, "debugpy.py").write_text("raise ImportError")  # a fifth of the start
        env = {"NBMEM_DIR": os.environ["SMALLBOX_OUT"], "PYTHONPATH": folder}
        _notebook = Notebook(folder, env=env)
    elif not _notebook.manager.is_alive():
        reload()
    _notebook.run(f"%nbmem guard {guard}\nprecious = 42\n{MEASURE}")
    return _notebook


def reload():
    wait_until(lambda: not _notebook.watchdogs(), 60)
    _notebook.restart(now=True)
    greeting = _notebook.run("%load_ext nbmem").text
    return greeting or wait_until(lambda: _notebook.run("pass").text, 60)


def guarded(name):
    notebook, (setup, source) = kernel(), RUNAWAYS[name]
    notebook.run(f"{setup}\n{MEASURE}")
    cell = notebook.run(source, check=False)
    record = notebook.last_record()
    notebook.run("rows = None\nnbmem.free();")
    if name == "growing workers":
        wait_until(lambda: not notebook.evaluate("len(multiprocessing.active_children())"), 60)
    return {
        "error": cell.error,
        "text": cell.text,
        "printed": cell.printed,
        "codes": [finding["code"] for finding in record["findings"]],
        "precious": notebook.evaluate("precious"),
        "large_cell_ran": notebook.run("len(b'x' * (ROOM // 2))", check=False).ok,
    }


def unguarded(name):
    notebook, (setup, source) = kernel("off"), RUNAWAYS[name]
    notebook.run(f"{setup}\n{MEASURE}")
    if name == "growing workers":  # the kernel is the largest, as when it holds the data set
        notebook.run(
            "data = b'x' * (ROOM // 2)\nopen('/proc/self/oom_score_adj', 'w').write('900')"
        )
        source = source.replace(
            "worker.start()",
            "worker.start(); open(f'/proc/{worker.pid}/oom_score_adj', 'w').write('0')",
        )
    try:
        notebook.run(source, check=False)
    except KernelDied:
        return {"greeting": reload(), **notebook.evaluate("nbmem.postmortem().to_dict()")}
    return None


def harmless(name):
    cell = kernel().run(HARMLESS[name], check=False)
    return {"error": cell.error, "codes": _notebook.last_codes(), "printed": cell.printed}


def neighbour(_):
    """A loop of steady size runs while another process takes nearly all the RAM."""
    notebook = kernel()
    request = notebook.start(
        "import os, time\nwhile not os.path.exists('stop'): len(b'x' * 8 * 2**20); time.sleep(0.05)"
    )
    hog = (
        "import time; from nbmem.system.limits import Limits; limits, held = Limits(), []\n"
        "while (room := limits.enforced()).available > room.limit // 16:\n"
        "    held.append(b'x' * 2**21)\n"
        "time.sleep(3)"
    )
    subprocess.run([sys.executable, "-c", hog], check=True)
    (notebook.folder / "stop").touch()
    cell = notebook.finish(request)
    return {"error": cell.error, "text": cell.text, "codes": notebook.last_codes()}


def swapping(_):
    source = "rows = [b'x' * (n + 2**20) for n in range(ROOM // 2**20 + 60)]"
    cell = kernel().run(source, check=False)
    return {"error": cell.error, "codes": _notebook.last_codes()}


def worker_then_kill(_):
    notebook = kernel("off")
    program = f"{FIRST_TO_DIE}; rows = []\nwhile True: rows.append(b'x' * 500_000)"
    notebook.run(
        f"import subprocess, sys\nworker = subprocess.run([sys.executable, '-c', {program!r}])"
    )
    worker_status = notebook.evaluate("worker.returncode")
    time.sleep(1)
    os.kill(notebook.pid, signal.SIGKILL)
    reload()
    return {"worker": worker_status, **notebook.evaluate("nbmem.postmortem().to_dict()")}


def worker_then_pool(_):
    """One cell's worker is killed for memory; a later cell's pool breaks for another reason."""
    notebook = kernel("off")
    program = f"{FIRST_TO_DIE}; rows = []\nwhile True: rows.append(b'x' * 500_000)"
    notebook.run(f"import os, subprocess, sys\nsubprocess.run([sys.executable, '-c', {program!r}])")
    notebook.run("from concurrent.futures import ProcessPoolExecutor as Pool")
    cell = notebook.run("Pool(1).submit(os._exit, 1).result()", check=False)
    unrelated = {"error": cell.error, "codes": notebook.last_codes()}
    cell = notebook.run(f"Pool(1).submit(exec, {program!r}).result()", check=False)
    return {"unrelated": unrelated, "text": cell.text}


def main(names):
    results = {}
    for name in names:
        function, _, argument = name.partition(": ")
        started = time.monotonic()
        try:
            results[name] = globals()[function](argument)
        except (KernelDied, AssertionError):
            results[name] = {"failure": traceback.format_exc()}
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
        Path(os.environ["SMALLBOX_OUT"], "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
