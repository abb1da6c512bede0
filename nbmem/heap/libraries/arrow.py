"""Arrow's tables and arrays, which also back pandas's strings."""

from typing import Any

from nbmem.heap.parts import WIDE, Buffer, TypeReader, WideContainer
from nbmem.heap.safe_inspect import built_in
from nbmem.model.tally import RAM


def _buffer(buffer: Any) -> list[Buffer]:
    while buffer.parent is not None:
        buffer = buffer.parent
    return [Buffer(RAM, buffer.address, buffer.size)] if buffer.is_cpu else []


def _array(array: Any) -> list[Any]:
    found = [part for buffer in built_in(array, "buffers")() if buffer for part in _buffer(buffer)]
    # `buffers` covers nested arrays, but not a dictionary's values.
    return [*found, array.dictionary] if hasattr(type(array), "dictionary") else found


def _chunks(chunked: Any) -> list[Any]:
    count = chunked.num_chunks
    if count <= WIDE:
        return list(chunked.chunks)
    return [WideContainer(count, chunked.iterchunks, chunked.chunk)]


def _describe_column(column: Any) -> str:
    return f"({len(column)},) {column.type}"


def _bulk(value: Any) -> int:
    return int(value.get_total_buffer_size())


_TABLE = TypeReader(
    lambda t: list(t.columns), lambda t: str(t.shape), _bulk, lambda t: t.shape, "table"
)

READERS = {
    "Buffer": TypeReader(_buffer, bulk=len),
    "Array": TypeReader(_array, _describe_column, _bulk),
    "ChunkedArray": TypeReader(_chunks, _describe_column, _bulk),
    "RecordBatch": _TABLE,
    "Table": _TABLE,
}
