"""RMM's buffers, which cuDF's columns lead to. They do not tell their device; RAPIDS uses one."""

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import built_in


def _contents(buffer: object) -> list[Buffer]:
    size = built_in(buffer, "size")
    return [Buffer("cuda:0", built_in(buffer, "ptr"), size)] if size else []


READERS = {"DeviceBuffer": TypeReader(_contents, bulk=lambda buffer: built_in(buffer, "size"))}
