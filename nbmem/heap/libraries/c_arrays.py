"""ctypes' arrays, such as `create_string_buffer` makes."""

import ctypes
from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import built_in
from nbmem.model.tally import RAM


def _contents(array: Any) -> list[Buffer]:
    """One made `from_address` or `from_buffer` does not own its memory."""
    is_owner = built_in(array, "_b_needsfree_")
    return [Buffer(RAM, ctypes.addressof(array), ctypes.sizeof(array))] if is_owner else []


READERS = {"Array": TypeReader(_contents, bulk=ctypes.sizeof, family="object")}
