"""PyTorch: storages, gradients, optimizer state, and what autograd saved for the backward pass."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from nbmem.heap.parts import Buffer, Reader
from nbmem.heap.static import built_in, class_dict, instance_dict, is_a, mro
from nbmem.model.tally import RAM, Use

T = TypeVar("T")

_torch = sys.modules["torch"]
_Tensor = _torch.Tensor.__base__
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_CUDA_BLOCK = 512


def _without_overrides(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Even `.shape` calls a subclass's `__torch_function__`, and any active mode."""

    @functools.wraps(read)
    def reading(value: object) -> T:
        with _torch._C.DisableTorchFunction(), _torch._C._DisableTorchDispatch():
            return read(value)

    return reading


def _get(tensor: object, name: str) -> Any:
    return class_dict(_Tensor)[name].__get__(tensor)


def _storage(storage: Any, use: Use = "data") -> list[Buffer]:
    size, device = storage.nbytes(), storage.device
    if not size or device.type == "meta":
        return []
    if device.type == "cuda":
        size = -(-size // _CUDA_BLOCK) * _CUDA_BLOCK
    place = RAM if device.type == "cpu" else f"{device.type}:{device.index or 0}"
    users = _torch._C._storage_Use_Count(storage._cdata) - 1
    if device.type == "mps":  # its pointers are handles, a few bytes apart
        return [Buffer(place, -storage._cdata << 40, size, use, max(1, users))]
    return [Buffer(place, storage.data_ptr(), size, use, max(1, users))]


def _buffers(tensor: object, use: Use) -> list[Buffer]:
    if parts := _SPARSE_PARTS.get(str(_get(tensor, "layout"))):
        detached = _Tensor.detach(tensor)
        return [buffer for part in parts for buffer in _buffers(_get(detached, part)(), use)]
    try:
        return _storage(_Tensor.untyped_storage(tensor), use)
    except (RuntimeError, NotImplementedError):  # a wrapper, whose attributes have the data
        return []


def _tensor(tensor: object) -> list[Any]:
    graph = None
    with contextlib.suppress(RuntimeError):  # a view whose base was changed in place
        graph = _get(tensor, "grad_fn")
    if is_a(tensor, _torch.nn.Parameter):
        use: Use = "weights"
    else:
        use = "data" if graph is None else "activations"
    found: list[Any] = [graph, *_buffers(tensor, use)]
    # Asking any other tensor for its gradient prints a warning.
    if graph is None or _get(tensor, "retains_grad"):
        gradient = _get(tensor, "grad")
        if gradient is not None:
            found += [*_buffers(gradient, "gradients"), _get(gradient, "grad_fn")]
    return found


def _graph_node(node: object) -> list[Any]:
    found = [following for following, _ in built_in(node, "next_functions")]
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError, AttributeError):  # released by `backward`
            saved = built_in(node, name)
            if name == "variable":
                found.append(saved)
            else:
                for slot in saved if type(saved) is tuple else [saved]:
                    found += _saved_tensor(slot)
    return found


def _saved_names(kind: type) -> list[str]:
    """Never `_saved_*`: unpacking one runs the user's hooks, and a checkpoint's forward pass."""
    names = (name for base in mro(kind)[-2:] for name in class_dict(base))
    return [name for name in names if name.startswith("_raw_saved_") or name == "variable"]


def _saved_tensor(slot: Any) -> list[Any]:
    data, unpack = slot.data, slot.unpack_hook
    if is_a(data, _Tensor):
        return [*_buffers(data, "saved"), unpack]
    return [data, unpack]


def _tensors_in(*mappings: Any) -> Iterator[object]:
    for mapping in mappings:
        if is_a(mapping, dict):
            yield from (value for value in list(dict.values(mapping)) if is_a(value, _Tensor))


def _module(module: object) -> list[Buffer]:
    tensors = _tensors_in(instance_dict(module).get("_buffers"))
    return [buffer for tensor in tensors for buffer in _buffers(tensor, "weights")]


def _optimizer(optimizer: object) -> list[Buffer]:
    tensors = _tensors_in(*dict.values(instance_dict(optimizer)["state"]))
    return [buffer for tensor in tensors for buffer in _buffers(tensor, "optimizer state")]


def _shape(tensor: object) -> tuple[int, ...]:
    return tuple(_get(tensor, "shape"))


def _describe_tensor(tensor: object) -> str:
    dtype, device = str(_get(tensor, "dtype")).removeprefix("torch."), _get(tensor, "device")
    place = "" if device.type == "cpu" else f" on {device}"
    return f"{_shape(tensor)} {dtype}{place}" + ("" if _get(tensor, "is_leaf") else ", with graph")


def parameters_of(module: object) -> list[Any]:
    """Like `Module.parameters`, which a subclass may override."""
    modules, seen, found = [module], {id(module)}, {}
    for current in modules:
        stored = instance_dict(current)
        found.update({id(tensor): tensor for tensor in _tensors_in(stored.get("_parameters"))})
        for child in list(dict.values(stored.get("_modules", {}))):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return list(found.values())


def _describe_module(module: object) -> str:
    count = sum(_Tensor.numel(parameter) for parameter in parameters_of(module))
    return f"of {count / 1e6:,.1f}M parameters" if count >= 1e5 else f"of {count:,} parameters"


def _bulk(tensor: object) -> int:
    return int(_Tensor.numel(tensor) * _Tensor.element_size(tensor))


_safe = _without_overrides

READERS = {
    **dict.fromkeys(
        ["TensorBase", "_TensorBase"],
        Reader(_safe(_tensor), _safe(_describe_tensor), _safe(_bulk), _safe(_shape), "tensor"),
    ),
    "StorageBase": Reader(_storage),
    "_FunctionBase": Reader(_safe(_graph_node), family="tensor", identity="wrapper"),
    "Module": Reader(_safe(_module), _safe(_describe_module), family="model"),
    "Optimizer": Reader(_safe(_optimizer), family="optimizer"),
}
