"""`mmap` objects: mapped files, which are not resident, and shared memory, which is."""

import ctypes
import mmap

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import built_in
from nbmem.model.tally import RAM


def _contents(mapping: mmap.mmap) -> list[Buffer]:
    if built_in(mapping, "closed"):
        return []
    size = mmap.mmap.__len__(mapping)
    try:
        return [Buffer(RAM, ctypes.addressof(ctypes.c_char.from_buffer(mapping)), size, "external")]
    except TypeError:  # read-only, so a file
        return []


READERS = {"mmap": TypeReader(_contents, bulk=mmap.mmap.__len__)}
