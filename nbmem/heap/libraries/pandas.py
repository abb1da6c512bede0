"""pandas, whose data the walk finds by itself, in NumPy and Arrow arrays."""

from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.heap.safe_inspect import instance_dict
from nbmem.model.tally import RAM


def _shape(frame: object) -> tuple[int, ...]:
    return tuple(reversed(instance_dict(frame)["_mgr"].shape))


def _describe(frame: object) -> str:
    dtypes = {str(block.dtype) for block in instance_dict(frame)["_mgr"].blocks}
    return f"{_shape(frame)} {', '.join(sorted(dtypes)) if len(dtypes) <= 3 else 'mixed'}"


def _bulk(frame: object) -> int:
    return sum(block.values.nbytes for block in instance_dict(frame)["_mgr"].blocks)


def _copier(frame: object) -> str | None:
    arrays = [block.values for block in instance_dict(frame)["_mgr"].blocks]
    borrows = any(getattr(array, "base", None) is not None for array in arrays)
    return "copy" if borrows and all(array.dtype.kind != "O" for array in arrays) else None


def _lookup_table(table: Any) -> list[Buffer]:
    """An index builds one at its first lookup, larger than the index itself."""
    return [Buffer.owned_by(table, RAM, table.sizeof())]


READERS = {
    "NDFrame": TypeReader(None, _describe, _bulk, _shape, "table", copier=_copier),
    "HashTable": TypeReader(_lookup_table),
}
