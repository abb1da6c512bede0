"""TensorFlow's eager tensors and variables, and through them Keras models."""

import ctypes
import math
import re
import sys
from typing import Any

from nbmem.heap.libraries.capsules import pointer_in
from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import instance_dict
from nbmem.model.tally import RAM


def _place(device: str) -> str:
    gpu = re.search(r"GPU:(\d+)$", device)
    return f"cuda:{gpu[1]}" if gpu else RAM


def _size(shape: Any, dtype: Any) -> int:
    """Returns a tensor's bytes; zero for strings, handles and other types of no fixed size."""
    return math.prod(shape) * int(dtype.size) if dtype.is_numeric or dtype.is_bool else 0


def _bulk(tensor: Any) -> int:
    return _size(tensor._shape_tuple(), tensor.dtype)


def _tensor(tensor: Any) -> list[Buffer]:
    size, place = _bulk(tensor), _place(tensor.backing_device)
    if not size:
        return []
    if place != RAM:  # exporting would wait for the device to finish its work
        return [Buffer.owned_by(tensor, place, size)]
    # Only the address shows that `reshape` and `identity` share their input's memory.
    capsule = sys.modules["tensorflow"].experimental.dlpack.to_dlpack(tensor)
    address = ctypes.c_size_t.from_address(pointer_in(capsule, b"dltensor")).value
    return [Buffer(place, address, size)]


def _variable(variable: object) -> list[Buffer]:
    stored = instance_dict(variable)
    handle, size = stored["_handle"], _size(stored["_shape"], stored["_dtype"])
    return [Buffer.owned_by(handle, _place(handle.device), size, "weights")]


def _describe_variable(variable: object) -> str:
    stored = instance_dict(variable)
    return f"{tuple(stored['_shape'])} {stored['_dtype'].name}"


READERS = {
    "_EagerTensorBase": TypeReader(
        _tensor,
        lambda tensor: f"{tensor._shape_tuple()} {tensor.dtype.name}",
        _bulk,
        lambda tensor: tensor._shape_tuple(),
    ),
    "BaseResourceVariable": TypeReader(_variable, _describe_variable),
}
