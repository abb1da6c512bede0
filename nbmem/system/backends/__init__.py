"""One back end for each OS, behind one protocol. `backend` is this machine's."""

import sys

from nbmem.system.backends.protocol import Backend

backend: Backend
if sys.platform == "linux":
    from nbmem.system.backends.linux import Linux

    backend = Linux()
elif sys.platform == "win32":
    from nbmem.system.backends.windows import Windows

    backend = Windows()
else:
    from nbmem.system.backends.macos import MacOS

    backend = MacOS()


def is_running(pid: int, started: float | None) -> bool:
    stat = backend.read_stat(pid)
    return stat is not None and not stat.is_zombie and started in (None, stat.started)
