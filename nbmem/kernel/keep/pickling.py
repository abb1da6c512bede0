"""cloudpickle, taught to hand over large data without a copy, and to keep views and globals."""

import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from nbmem.heap.retention import is_of
from nbmem.heap.safe_inspect import instance_dict
from nbmem.kernel.keep import rebuild
from nbmem.model.sizes import MIB

CHUNK = 4 * MIB

_NAMESPACE = "namespace"
_CACHE: Any = type(functools.cache(len))


class Payload(NamedTuple):
    """One of protocol 5's buffers. What is not in one piece in RAM is produced as it is written."""

    size: int
    """For a stream, roughly."""
    chunks: Callable[[], Iterable[Any]]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, namespace: Mapping[str, object]) -> None:
        self.payloads: list[Payload] = []
        self.has_code = False
        # The callback must not refer to the pickler: that cycle would keep all that it has seen.
        self._deferred: dict[int, Payload] = {}
        collect = functools.partial(_collect, self.payloads, self._deferred)
        super().__init__(file, protocol=5, buffer_callback=collect)
        self._namespace = namespace
        self._storages: dict[int, Any] = {}
        self._unshared: set[int] = set()
        self._tokens: list[bytearray] = []

    def persistent_id(self, value: object) -> str | None:
        return _NAMESPACE if value is self._namespace else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        package = kind.__module__.partition(".")[0] if type(kind.__module__) is str else ""
        reduced: Any = None
        if package == "numpy" and kind is sys.modules["numpy"].ndarray:
            reduced = self._array(value)
        elif package == "torch" and kind.__name__ in ("TypedStorage", "UntypedStorage"):
            reduced = self._storage(value)
        elif package == "polars" and kind.__name__ in ("DataFrame", "Series"):
            reduced = self._polars(value)
        elif package == "pandas" and is_of(value, "pandas", "NDFrame"):
            # pandas tracks by itself which frames share arrays, and that is not pickled.
            for array in (block.values for block in value._mgr.blocks):
                parts = [getattr(array, "_ndarray", None), *instance_dict(array).values()]
                self._unshared.update(map(id, [array, *parts]))
        elif package == "pandas" and is_of(value, "pandas", "ArrowExtensionArray"):
            reduced = _arrow_column(value)
        elif package == "ipywidgets" or is_of(value, "IPython", "InteractiveShell"):
            raise pickle.PicklingError(f"a {kind.__name__} lives only in its kernel")
        elif kind is _CACHE and getattr(value, "__module__", None) == "__main__":
            options = value.cache_parameters()
            reduced = rebuild.cached, (value.__wrapped__, options["maxsize"], options["typed"])
        return reduced or self._in_notebook(value, super().reducer_override(value))

    def _in_notebook(self, value: Any, reduced: Any) -> Any:
        """A notebook's function must see the notebook's variables, and not copies of them."""
        if type(value) is not types.FunctionType or reduced is NotImplemented:
            return reduced
        self.has_code = True
        if value.__globals__ is not self._namespace:
            return reduced
        make, (code, _, *arguments), (attributes, slots), *rest = reduced
        return (
            make,
            (code, self._namespace, *arguments),
            (attributes, {**slots, "__globals__": {}}),
            *rest,
        )

    def _array(self, array: Any) -> Any:
        if array.dtype.hasobject or not array.nbytes or not array.ndim:
            return None
        root, is_writable = array, array.flags.writeable
        while type(root.base) is type(array):
            root = root.base
        is_own = id(array) in self._unshared
        if (
            root is not array
            and not is_own
            and root.flags.forc
            and not root.dtype.hasobject
            and root.ndim
        ):
            offset = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
            return rebuild.view, (
                root,
                array.dtype,
                array.shape,
                array.strides,
                offset,
                is_writable,
            )
        order = "F" if abs(array.strides[0]) < abs(array.strides[-1]) else "C"
        buffer = self._defer(array.nbytes, functools.partial(_array_chunks, array, order))
        return rebuild.array, (buffer, array.dtype, array.shape, order, is_writable or is_own)

    def _storage(self, storage: Any) -> Any:
        if untyped := vars(storage).get("_untyped_storage"):
            return rebuild.typed_storage, (
                self._storages.setdefault(untyped._cdata, untyped),
                storage.dtype,
            )
        if (
            hasattr(storage, "_untyped_storage")
            or not storage.nbytes()
            or storage.device.type == "meta"
        ):
            return None
        buffer = self._defer(storage.nbytes(), functools.partial(storage_chunks, storage))
        return rebuild.storage, (buffer, str(storage.device))

    def _polars(self, value: Any) -> Any:
        is_series = type(value).__name__ == "Series"
        frame = value.to_frame() if is_series else value
        if not frame.width or sys.modules["polars"].Object in frame.dtypes:
            return None
        size = max(1, frame.estimated_size())
        rows = max(1, frame.height * 2 * CHUNK // size)
        parts = [
            self._defer(min(size, 2 * CHUNK), functools.partial(_polars_chunks, frame, start, rows))
            for start in range(0, max(1, frame.height), rows)
        ]
        return rebuild.polars_frame, (parts, is_series)

    def _defer(self, size: int, chunks: Callable[[], Iterable[Any]]) -> pickle.PickleBuffer:
        self._tokens.append(token := bytearray(1))
        self._deferred[id(token)] = Payload(size, chunks)
        return pickle.PickleBuffer(token)


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, buffers: Iterable[Any], namespace: Mapping[str, object]) -> None:
        super().__init__(file, buffers=buffers)
        self._namespace = namespace

    def persistent_load(self, key: object) -> object:
        return self._namespace


def _collect(
    payloads: list[Payload], deferred: dict[int, Payload], buffer: pickle.PickleBuffer
) -> None:
    raw = buffer.raw()
    chunks = (raw[start : start + CHUNK] for start in range(0, raw.nbytes, CHUNK))
    payloads.append(
        deferred.get(id(memoryview(buffer).obj)) or Payload(raw.nbytes, chunks.__iter__)
    )


def _array_chunks(array: Any, order: str) -> Iterator[Any]:
    ordered = array.T if order == "F" else array
    step = max(1, CHUNK // array.itemsize)
    flat = ordered.reshape(-1) if ordered.flags.c_contiguous else ordered.flat
    for start in range(0, array.size, step):
        yield flat[start : start + step].view("uint8").data


def storage_chunks(storage: Any) -> Iterator[Any]:
    import ctypes

    torch = sys.modules["torch"]
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    for start in range(0, len(flat), CHUNK):
        part = flat[start : start + CHUNK].cpu()
        yield (ctypes.c_char * len(part)).from_address(part.data_ptr())


def _arrow_column(column: Any) -> Any:
    """pandas would copy it whole, which only a slice of a far larger array needs."""
    chunks = instance_dict(column).get("_pa_array")
    if chunks is None or chunks.get_total_buffer_size() > chunks.nbytes * 2:
        return None
    return rebuild.with_attributes, (type(column), {**instance_dict(column), "_cache": {}})


def _polars_chunks(frame: Any, start: int, rows: int) -> Iterator[Any]:
    newest = sys.modules["polars"].CompatLevel.newest()
    yield frame.slice(start, rows).write_ipc_stream(None, compat_level=newest).getbuffer()
