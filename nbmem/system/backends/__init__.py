"""One back end for each OS, behind one protocol. `backend` is this machine's."""

import sys

from nbmem.system.backends.protocol import Backend

backend: Backend
if sys.platform == "linux":
    from nbmem.system.backends.linux import Linux

    backend = Linux()
else:
    from nbmem.system.backends.portable import MacOS, Windows

    backend = Windows() if sys.platform == "win32" else MacOS()


def is_running(pid: int, started: float | None) -> bool:
    stat = backend.read_stat(pid)
    return stat is not None and not stat.is_zombie and started in (None, stat.started)
