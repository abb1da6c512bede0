"""JAX arrays, shard by shard."""

from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.model.tally import RAM


def _place(device: Any) -> str:
    if device.platform == "cpu":
        return RAM
    is_gpu = device.platform == "gpu"
    return f"cuda:{device.local_hardware_id}" if is_gpu else f"{device.platform}:{device.id}"


def _contents(array: Any) -> list[Buffer]:
    if array.is_deleted():  # donated to a computation
        return []
    found = []
    for shard in array._arrays:
        (device,) = shard.sharding.device_set
        place = RAM if "host" in (shard.sharding.memory_kind or "") else _place(device)
        # Asking for the address of a result still being computed would wait for it.
        if shard.is_ready():
            found.append(Buffer(place, shard.unsafe_buffer_pointer(), shard.nbytes))
        else:
            found.append(Buffer.owned_by(shard, place, shard.nbytes))
    return found


READERS = {
    "ArrayImpl": TypeReader(
        _contents,
        lambda array: f"{array.shape} {array.dtype}",
        lambda array: array.nbytes,
        lambda array: array.shape,
    )
}
