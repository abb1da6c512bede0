"""The handles through which pools, executors and loaders own their worker processes."""

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import instance_dict
from nbmem.model.tally import WORKER


def _process(handle: object) -> list[Buffer]:
    stored = instance_dict(handle)
    is_running = type(stored.get("pid")) is int and stored.get("returncode") is None
    return [Buffer(WORKER, stored["pid"], 0)] if is_running else []


READERS = {"Popen": TypeReader(_process, family="object")}
