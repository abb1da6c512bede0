"""What a GPU will really give. Run as a process of its own, whose end returns all that it took.

    python -m nbmem.system.probe '[ORDINAL, SHARED_RAM_CEILING, IS_UNIFIED]'

It prints one JSON object, which is empty if there is no such device.
"""

import contextlib
import ctypes
import importlib
import json
import os
import sys
import uuid
from typing import Any, Protocol

from nbmem.model.sizes import MIB

_GRAIN = 2 * MIB
_NO_DEVICE = (100, 101)
_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED


class Refused(Exception):
    """The driver would not do it; the message says what."""


class ProbedGpu(Protocol):
    uuid: str | None
    is_integrated: bool

    def start(self) -> int:
        """Create the context, and return the memory that is then free."""

    def take(self, size: int) -> Any:
        """A handle, or None if there is no room."""

    def give_back(self, block: Any) -> None: ...


class DriverGpu:
    """Allocates on a GPU through NVIDIA's driver, which needs no framework."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1" if os.name == "posix" else "nvcuda.dll")
        self._allocate, self._device = self._cuda.cuMemAlloc_v2, ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), ordinal)
        raw, flag = ctypes.create_string_buffer(16), ctypes.c_int()
        self._call("cuDeviceGetUuid", raw, self._device)
        self._call("cuDeviceGetAttribute", ctypes.byref(flag), _INTEGRATED, self._device)
        self.uuid: str | None = str(uuid.UUID(bytes=raw.raw))
        self.is_integrated = bool(flag.value)

    def start(self) -> int:
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def take(self, size: int) -> Any:
        block = ctypes.c_uint64()
        return block if self._allocate(ctypes.byref(block), ctypes.c_size_t(size)) == 0 else None

    def give_back(self, block: Any) -> None:
        self._call("cuMemFree_v2", block)

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._cuda, function)(*arguments)) in _NO_DEVICE:
            raise LookupError
        if status:
            text = ctypes.c_char_p()
            self._cuda.cuGetErrorString(status, ctypes.byref(text))
            raise Refused(f"{function} failed: {(text.value or b'').decode()} ({status})")


class TorchGpu:
    """Allocates through PyTorch, for GPUs with another driver, such as AMD's."""

    def __init__(self, ordinal: int) -> None:
        # The user's settings could cap the allocator, or join blocks into one.
        for variable in [name for name in os.environ if name.endswith("ALLOC_CONF")]:
            del os.environ[variable]
        self._torch, self._device = importlib.import_module("torch"), f"cuda:{ordinal}"
        if ordinal >= self._torch.cuda.device_count():
            raise LookupError
        properties = self._torch.cuda.get_device_properties(ordinal)
        self.uuid = str(getattr(properties, "uuid", "")) or None
        self.is_integrated = bool(properties.is_integrated)

    def start(self) -> int:
        return int(self._torch.cuda.mem_get_info(self._device)[0])

    def take(self, size: int) -> Any:
        with contextlib.suppress(self._torch.cuda.OutOfMemoryError):
            return [self._torch.empty(size, dtype=self._torch.uint8, device=self._device)]
        return None

    def give_back(self, block: Any) -> None:
        block.clear()
        self._torch.cuda.empty_cache()


def largest_block(gpu: ProbedGpu, ceiling: int) -> int:
    """Finds the largest block that can be allocated by bisection, freeing each at once."""
    fits, too_large = 0, ceiling // _GRAIN + 1
    grains = too_large - 1
    while too_large - fits > 1:
        if (block := gpu.take(grains * _GRAIN)) is None:
            too_large = grains
        else:
            gpu.give_back(block)
            fits = grains
        grains = (fits + too_large) // 2
    return fits * _GRAIN


def total_in_pieces(gpu: ProbedGpu, ceiling: int, piece: int) -> int:
    blocks, total = [], 0
    while piece >= _GRAIN:
        if total + piece <= ceiling and (block := gpu.take(piece)) is not None:
            blocks.append(block)
            total += piece
        else:
            piece = piece // 2 // _GRAIN * _GRAIN
    for block in blocks:
        gpu.give_back(block)
    return total


def measure(ordinal: int, shared_ram_ceiling: int, is_unified: bool) -> dict[str, object]:
    figures: dict[str, object] = {}
    try:
        try:
            gpu: ProbedGpu = DriverGpu(ordinal)
        except (OSError, AttributeError):
            gpu = TorchGpu(ordinal)
        figures["uuid"] = gpu.uuid
        ceiling = free = gpu.start()
        if is_unified or gpu.is_integrated:
            ceiling = min(free, shared_ram_ceiling)
        block = largest_block(gpu, ceiling)
        total = total_in_pieces(gpu, ceiling, block)
    except (LookupError, ImportError):
        return {}
    except (Refused, RuntimeError) as error:
        return figures | {"error": str(error).partition("\n")[0]}
    return figures | {"free": free, "ceiling": ceiling, "largest_block": block, "total": total}


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
