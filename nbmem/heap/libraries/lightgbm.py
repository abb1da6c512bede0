"""LightGBM's data sets.

One does not tell which of its columns are sparse or bundled. So the size of its bins is only its
claim on what a cell was measured to keep.
"""

import sys

from nbmem.heap.parts import TypeReader
from nbmem.heap.safe_inspect import instance_dict

_Dataset = sys.modules["lightgbm.basic"].Dataset
_LABEL = 4


def _shape(data_set: object) -> tuple[int, int]:
    stored = instance_dict(data_set)
    is_built = stored.get("_handle", stored.get("handle")) is not None
    return (_Dataset.num_data(data_set), _Dataset.num_feature(data_set)) if is_built else (0, 0)


def _expected(data_set: object) -> int:
    rows, columns = _shape(data_set)
    return rows * (columns + _LABEL)


def _describe(data_set: object) -> str:
    return str(shape) if any(shape := _shape(data_set)) else ""


READERS = {
    "Dataset": TypeReader(None, _describe, family="object", is_opaque=True, expected=_expected)
}
