"""A `LocalCluster` on the loopback address, in processes that are not the kernel's."""

import contextlib
import subprocess
import sys

import psutil

PROGRAM = """
import sys, dask, distributed
dask.config.set({"distributed.scheduler.allowed-failures": 0})
# Else it gives up for good on a worker that happens to be restarting 15 s after an earlier kill.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
cluster = distributed.LocalCluster(
    n_workers=2, threads_per_worker=1, memory_limit="700MiB", host="127.0.0.1",
    dashboard_address=None, worker_dashboard_address=None, silence_logs=100,
    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    local_directory=sys.argv[1],
)
print(cluster.scheduler_address, flush=True)
sys.stdin.read()
"""
WORKER_LIMIT = 700 << 20


class DaskCluster:
    def __init__(self, folder):
        self.process = psutil.Popen(
            [sys.executable, "-c", PROGRAM, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.address = self.process.stdout.readline().strip()
        self.connect = (
            "import dask.array as da, numpy as np\n"
            "from distributed import Client, wait, futures_of\n"
            f"client = Client({self.address!r})"
        )

    def kill(self):
        with contextlib.suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()
