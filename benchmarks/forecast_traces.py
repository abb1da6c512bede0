"""Records the memory of real loops, for the tests of the forecast.

Each loop runs in its own process for a minute, paced so that all can run at once. RAM is read from
outside, and the GPU from PyTorch's counter on the simulated GPU, as the watchdog reads them.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SECONDS, PERIOD = 60, 0.1

PRELUDE = """
import collections, functools, gc, io, json, random, sqlite3, sys, threading, time, warnings
import numpy as np
warnings.simplefilter("ignore")
kept = []
def turns(pause):
    print(flush=True); sys.stdin.readline(); GO.set()
    for turn in range(10**9):
        yield turn
        time.sleep(pause * random.uniform(0.7, 1.3))
GO = threading.Event()
"""
ON_GPU = f"""
import torch, torch.nn as nn
model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024)).cuda()
opt = torch.optim.Adam(model.parameters())
def batch(rows=2048): return torch.randn(rows, 1024, device="cuda")
def train(rows=2048):
    out = model(batch(rows)); time.sleep(0.03)
    opt.zero_grad(); out.mean().backward(); opt.step()
    return out
def sample():
    GO.wait()
    while not time.sleep({PERIOD}): print(time.time(), torch.cuda.memory_allocated(), flush=True)
threading.Thread(target=sample, daemon=True).start()
"""
PANDAS = "import pandas as pd\n"

LEAKING = {
    "arrays in a list": "for _ in turns(0.1): kept.append(np.ones(50_000))",
    "records in a list": "for n in turns(0.1): kept += [{'s': str(i)} for i in range(1500)]",
    "concat in a loop": PANDAS + "df = pd.DataFrame()\n"
    "for _ in turns(0.5): df = pd.concat([df, pd.DataFrame(np.ones((20_000, 8)))])",
    "figures left open": "import matplotlib.pyplot as plt\n"
    "for _ in turns(1): plt.figure().canvas.draw(); plt.imshow(np.ones((500, 500)))",
    "an unbounded cache": "load = functools.cache(lambda n: np.ones(40_000))\n"
    "for n in turns(0.1): load(n)",
    "a leak under temporaries": "for _ in turns(0.1):\n"
    "    work = np.ones(5_000_000); time.sleep(0.1); kept.append(work[:80_000].copy()); del work",
    "a result every four seconds": "for _ in turns(4): kept.append(np.ones(2_000_000))",
    "rows into SQLite": "db = sqlite3.connect(':memory:'); db.execute('create table t(v)')\n"
    "for _ in turns(0.1): db.executemany('insert into t values (?)', [(b'x' * 900,)] * 400)",
    "GPU: outputs kept": "for _ in turns(0.05): kept.append(train().detach())",
    "GPU: graphs kept": "for _ in turns(0.2): kept.append(model(batch(256)).mean())",
    "GPU: a small leak under large steps": "for _ in turns(0.05):\n"
    "    kept.append(train(8192)[:128].detach().clone())",
}
HEALTHY = {
    "a steady loop": "for _ in turns(0.1): np.ones(5_000_000).sum()",
    "a load, then work": "for n in turns(0.1): kept += [np.ones(200_000)] * (n < 100)",
    "a buffer that is flushed": "for n in turns(0.1):\n"
    "    kept.append(np.ones(100_000))\n    if n % 100 == 99: kept.clear()",
    "a bounded queue": "queue = collections.deque(maxlen=110)\n"
    "for _ in turns(0.1): queue.append(np.ones(100_000))",
    "a cache that fills up": "load = functools.cache(lambda n: np.ones(20_000))\n"
    "for _ in turns(0.1): [load(random.randrange(1000)) for _ in range(7)]",
    "a cache of popular keys": "load = functools.lru_cache(300)(lambda n: np.ones(40_000))\n"
    "for _ in turns(0.1): [load(int(random.paretovariate(1) * 10)) for _ in range(20)]",
    "cycles that the collector takes": "for _ in turns(0.05):\n"
    "    node = [np.ones(100_000), *([] for _ in range(40))]; node.append(node); del node",
    "chunks of a file": PANDAS + "text = 'a,b\\n' + '1.5,word\\n' * 100_000\n"
    "for _ in turns(1): chunk = pd.read_csv(io.StringIO(text)).groupby('b').sum()",
    "GPU: training": "for _ in turns(0.05): train()",
    "GPU: batches of many lengths": "for _ in turns(0.05): y = train(random.randint(256, 9999))",
    "GPU: predictions gathered in each epoch": "for n in turns(0.05):\n"
    "    kept.append(train().detach())\n    if n % 110 == 109: kept.clear()",
}


def start(name, source):
    is_gpu = name.startswith("GPU")
    launcher = [ROOT / "tests/rigs/simgpu/simgpu", "--"] * is_gpu
    command = [*launcher, sys.executable, "-c", PRELUDE + ON_GPU * is_gpu + source]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main():
    loops = {name: start(name, source) for name, source in (LEAKING | HEALTHY).items()}
    samples = {name: [] for name in loops}
    try:
        for loop in loops.values():
            loop.stdout.readline()
        for loop in loops.values():
            print(file=loop.stdin, flush=True)
        began = time.time()
        while time.time() < began + SECONDS:
            for name in (name for name in loops if not name.startswith("GPU")):
                memory = psutil.Process(loops[name].pid).memory_info()
                samples[name].append((time.time(), memory.rss - memory.shared))
            time.sleep(PERIOD)
    finally:
        for loop in loops.values():
            loop.kill()
    lines = []
    for name, loop in loops.items():
        points = samples[name] or [map(float, line.split()) for line in loop.stdout]
        points = [[round((at - began) * 1000), int(size) >> 10] for at, size in points]
        trace = {"name": name, "leaks": name in LEAKING, "ms_and_kib": points}
        lines.append(json.dumps(trace, separators=(",", ":")) + "\n")
    (ROOT / "tests/watchdog/traces.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
