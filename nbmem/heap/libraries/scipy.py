"""SciPy's sparse matrices, whose data the walk finds by itself, in NumPy arrays."""

from nbmem.heap.parts import TypeReader
from nbmem.heap.safe_inspect import instance_dict


def _shape(matrix: object) -> tuple[int, ...]:
    return tuple(map(int, instance_dict(matrix)["_shape"]))


def _describe(matrix: object) -> str:
    stored = instance_dict(matrix)
    return f"{_shape(matrix)} {stored['dtype'] if 'dtype' in stored else stored['data'].dtype}"


READERS = dict.fromkeys(["_spbase", "spmatrix"], TypeReader(None, _describe, None, _shape))
