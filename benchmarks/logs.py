"""How long `nbmem explain` takes on large and awkward logs, and how much memory it needs.

python -m benchmarks.logs [MEGABYTES]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ERROR = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 14.56 GiB of which 1.10 GiB is free. Of the allocated memory 13.20 GiB is "
    "allocated by PyTorch, and 120.00 MiB is reserved by PyTorch but unallocated.\n"
)
KILL = "Out of memory: Killed process {} (python) total-vm:904116kB, anon-rss:640012kB\n"
WORDS = "out of memory allocate failed error killed total free tried to the bytes GPU 12"
CASES = Path(__file__).parents[1] / "tests/log_parsers/cases.jsonl"
MESSAGES = [json.loads(line)["text"] for line in CASES.read_bytes().splitlines()]
STEP = "2026-05-14 09:08:07 INFO step 280 loss=1.7912 memory: 15120\n"

# The command reports its own peak, since `ru_maxrss` would start from this process's.
MEASURED = """
import re, sys, time
from nbmem.cli.main import main
main()
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.process_time(), peak, file=sys.stderr)
"""

# Each gives a block of text that is repeated to the full size.
LOGS = {
    "a training log": lambda: STEP,
    "the same, coloured": lambda: "\x1b[32m09:08:07\x1b[0m step \x1b[1m280\x1b[0m ━━━ memory 15\n",
    "the error on every line": lambda: ERROR,
    "a kill on every line": lambda: "".join(map(KILL.format, range(10_000))),
    "every known message, mixed": lambda: "\n".join(MESSAGES),
    "the same, far apart": lambda: ("\n" + STEP * 2000).join(MESSAGES),
    "one line of memory words": lambda: " ".join(random.choices(WORDS.split(), k=100_000)),
    "one line of digits": lambda: "1",
    "one line of letters": lambda: "e",
    "Windows-1252 bytes": lambda: "caf\udce9 \udc93ok\udc94\n",
}


def main(megabytes):
    random.seed(0)
    print(
        f"{'Log of ' + str(megabytes) + ' MB':28} {'Seconds':>8} {'CPU':>8} {'Peak MiB':>9}  Kind"
    )
    for name, make in LOGS.items():
        block = make().encode(errors="surrogateescape")
        block *= max(1, 1_000_000 // len(block))
        with tempfile.NamedTemporaryFile() as log:
            while log.tell() < megabytes * 500_000:
                log.write(block)
            log.write(ERROR.encode())
            while log.tell() < megabytes * 1_000_000:
                log.write(block)
            log.flush()
            started = time.monotonic()
            command = [sys.executable, "-c", MEASURED, "explain", log.name, "--json"]
            child = subprocess.run(command, capture_output=True, text=True, check=True)
        wall, (cpu, peak) = time.monotonic() - started, map(float, child.stderr.split())
        kind = json.loads(child.stdout)["kind"]
        print(f"{name:28} {wall:8.1f} {cpu:8.1f} {peak / 1024:9.0f}  {kind}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
