"""What psutil tells on any OS."""

import contextlib
import socket

import psutil

from nbmem.model.readings import ProcessMemory
from nbmem.system.backends.protocol import Backend, ProcessReader, Stat


class PsutilReader(ProcessReader):
    def __init__(self, pid: int) -> None:
        self._pid = pid

    def read(self) -> ProcessMemory | None:
        with contextlib.suppress(psutil.Error):
            if (memory := psutil.Process(self._pid).memory_info()).rss:
                return ProcessMemory(memory.rss, virtual=memory.vms)
        return None


class PsutilBackend(Backend):
    def read_stat(self, pid: int) -> Stat | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_zombie = process.status() == psutil.STATUS_ZOMBIE
            return Stat(process.ppid(), process.create_time(), is_zombie)
        return None

    def all_pids(self) -> set[int]:
        return set(psutil.pids())

    def anonymous_size(self, pid: int) -> int | None:
        memory = self.open_process(pid).read()
        return memory.committed if memory else None

    def machine_id(self) -> str:
        return socket.gethostname()
