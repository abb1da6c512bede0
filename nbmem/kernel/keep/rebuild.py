"""The functions that saved pickles call. Their names and arguments are part of the format."""

import contextlib
import functools
import io
import mmap
from typing import Any


def array(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any, is_writable: bool) -> Any:
    import numpy

    rebuilt = numpy.ndarray(shape, dtype, buffer, order=order)
    rebuilt.flags.writeable = is_writable
    return rebuilt


def view(base: Any, dtype: Any, shape: Any, strides: Any, offset: int, is_writable: bool) -> Any:
    import numpy

    rebuilt = numpy.ndarray(
        shape, dtype, base.reshape(-1, order="A").view("uint8"), offset, strides
    )
    rebuilt.flags.writeable = is_writable and base.flags.writeable
    return rebuilt


def storage(buffer: Any, device: str) -> Any:
    """One that was on a GPU comes back there, if there is one."""
    import torch

    flat = torch.frombuffer(buffer, dtype=torch.uint8)
    is_present = not device.startswith("cuda") or torch.cuda.is_available()
    return (flat.to(device) if is_present else flat).untyped_storage()


def typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def with_attributes(kind: Any, attributes: dict[str, Any]) -> Any:
    rebuilt = kind.__new__(kind)
    vars(rebuilt).update(attributes)
    return rebuilt


def polars_frame(parts: list[Any], is_series: bool) -> Any:
    import polars

    frame = polars.concat([_polars_part(polars, part) for part in parts], rechunk=False)
    return frame.to_series() if is_series else frame


def _polars_part(polars: Any, stream: Any) -> Any:
    """Only Arrow can read a mapped stream where it lies."""
    if isinstance(memoryview(stream).obj, mmap.mmap):
        with contextlib.suppress(ImportError, ValueError, NotImplementedError):
            import pyarrow.ipc

            table = pyarrow.ipc.open_stream(pyarrow.py_buffer(stream)).read_all()
            return polars.from_arrow(table, rechunk=False)
    return polars.read_ipc_stream(io.BytesIO(stream))


def cached(function: Any, most: int | None, is_typed: bool) -> Any:
    return functools.lru_cache(most, is_typed)(function)
