"""How much `%%memwatch --lines` slows a cell, beside the bare cell and `%mprun`.

    python -m benchmarks.lines [--rounds 7] [--python PATH] [WORKLOAD...]

Each workload is a function, since `%mprun` takes nothing else, and one of them also runs at the
top level. The variants take turns in one kernel; the figure is the ratio of their fastest rounds,
in the main thread's CPU time, drawing the report left out. `%mprun` needs `memory_profiler`,
and gets a thousandth of the plain Python work. Workloads whose library is missing are skipped.
"""

import argparse
import sys
import textwrap
from typing import NamedTuple

from benchmarks.kernels import kernel
from tests.rigs.notebook import Notebook


class Workload(NamedTuple):
    setup: str
    body: str
    passes: int
    target: float
    is_top_level: bool = False


TIGHT_LOOP = "total = 0\nfor i in range(n):\n    total += i"
WORKLOADS = {
    "tight loop": Workload("", TIGHT_LOOP, 10_000_000, 3),
    "tight loop, top level": Workload("", TIGHT_LOOP, 5_000_000, 3, is_top_level=True),
    "small objects": Workload(
        "", "rows = []\nfor i in range(n):\n    rows.append((i, str(i)))", 2_000_000, 3
    ),
    "NumPy, large arrays": Workload(
        "import numpy as np; a = np.random.rand(10_000_000)",
        "for _ in range(n):\n    b = np.sqrt(a) * 2\n    b.sum()",
        15,
        1.1,
    ),
    "NumPy, small arrays": Workload(
        "import numpy as np; a = np.random.rand(20_000)",
        "for _ in range(n):\n    b = np.sin(a)\n    np.sort(b)",
        1_500,
        1.1,
    ),
    "pandas, large frame": Workload(
        "import numpy as np, pandas as pd\n"
        "df = pd.DataFrame({'k': np.arange(3_000_000) % 1000, 'v': np.random.rand(3_000_000)})",
        "for _ in range(n):\n    g = df.groupby('k').v.mean()\n    df.merge(g, on='k')",
        5,
        1.1,
    ),
    "pandas, small frame": Workload(
        "import numpy as np, pandas as pd\n"
        "df = pd.DataFrame({'k': np.arange(1000) % 10, 'v': np.random.rand(1000)})",
        "for _ in range(n):\n    g = df.groupby('k').v.mean()\n    df.merge(g, on='k')",
        600,
        1.1,
    ),
    "PyTorch, training on the CPU": Workload(
        "import torch; from torch import nn\n"
        "net = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))\n"
        "opt, x = torch.optim.Adam(net.parameters()), torch.rand(256, 512)",
        "for _ in range(n):\n    loss = net(x).sum()\n    loss.backward()\n"
        "    opt.step()\n    opt.zero_grad()",
        150,
        1.1,
    ),
}
SETUP = """
import os, sys, time
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
sys.dont_write_bytecode = True
"""


def seconds(notebook: Notebook, code: str, magic: str = "") -> float:
    notebook.run(f"{magic}\nt = time.thread_time()\n{code}\nt = time.thread_time() - t")
    return notebook.evaluate("t")


def measure(notebook: Notebook, work: Workload, rounds: int, has_mprun: bool) -> list[str]:
    function = f"def work(n):\n{textwrap.indent(work.body, '    ')}\n"
    (notebook.folder / "workload.py").write_text(f"{work.setup}\n{function}")
    notebook.run(f"n = {work.passes}\n{function}")
    notebook.run("sys.modules.pop('workload', None); import workload")
    code = work.body if work.is_top_level else "work(n)"
    part = 1000 if work.target > 2 else 1
    bare, lines, mprun = [], [], []
    seconds(notebook, code, "%%memwatch --lines")
    for _ in range(rounds):
        bare.append(seconds(notebook, code))
        lines.append(seconds(notebook, code, "%%memwatch --lines"))
        if has_mprun and not work.is_top_level:
            call = f"%mprun -f workload.work workload.work({work.passes // part})"
            mprun.append(seconds(notebook, call) * part)
    ratios = [f"{min(times) / min(bare):.2f}×" if times else "" for times in (lines, mprun)]
    return [f"{min(bare):.2f} s", *ratios, f"{work.target}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="words from the names of those to run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--python", default=sys.executable, help="the kernel's interpreter")
    args = parser.parse_args()
    with kernel(SETUP, "%load_ext nbmem", python=args.python) as notebook:
        has_mprun = notebook.run("%load_ext memory_profiler", check=False).ok
        print(f"Python {notebook.evaluate('sys.version.split()[0]')}\n")
        print("| Workload | Bare | `--lines` | `%mprun` | Target |\n|---|--:|--:|--:|--:|")
        for name, work in WORKLOADS.items():
            is_wanted = not args.workloads or any(word in name for word in args.workloads)
            if is_wanted and notebook.run(work.setup, check=False).ok:
                figures = measure(notebook, work, args.rounds, has_mprun)
                print(f"| {' | '.join([name, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
