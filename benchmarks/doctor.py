"""How long `nbmem doctor` takes, start-up included, with 1,000 more processes on the machine."""

import subprocess
import sys
import time
from pathlib import Path

sleepers = [subprocess.Popen(["sleep", "120"]) for _ in range(1000)]
try:
    times = []
    for _ in range(5):
        started = time.monotonic()
        command = [Path(sys.executable).with_name("nbmem"), "doctor"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.monotonic() - started)
    print(f"median {sorted(times)[2]:.2f} s, slowest {max(times):.2f} s")
finally:
    for sleeper in sleepers:
        sleeper.kill()
        sleeper.wait()
