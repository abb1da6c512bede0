"""Files as people bring them: logs in any common encoding, gzipped or not, and notebooks."""

import codecs
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbmem.inquiry import notebook_json
from nbmem.model.errors import BadInput

_CHUNK = 1 << 20
_SAMPLE = 1 << 13
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f\x7f]")
_NOTEBOOK = re.compile(r'\s*\{\s*"(?:cells|nbformat)"\s*:')


@dataclass(frozen=True)
class CellOutput:
    position: int
    execution_count: int | None
    text: str


def read_file(stream: io.BufferedIOBase, name: str) -> Iterator[str] | list[CellOutput]:
    """A log's text in chunks, or a notebook's outputs."""
    chunks = _decode(stream, name)
    head = next((chunk for chunk in chunks if chunk.strip()), None)
    if head is None:
        raise BadInput(f"{name} is empty")
    sample = head[:_SAMPLE]
    if len(_CONTROL.findall(sample)) > len(sample) / 30 or sample.count("\0") > len(sample) / 4:
        raise BadInput(f"{name} is a binary file, not a log or a notebook")
    chunks = itertools.chain([head], chunks)
    is_notebook = name.lower().endswith((".ipynb", ".ipynb.gz")) or _NOTEBOOK.match(sample)
    return _outputs(_notebook(chunks, stream, name), name) if is_notebook else chunks


def read_notebook_json(stream: io.BufferedIOBase, name: str) -> Any:
    return _notebook(_decode(stream, name), stream, name)


def _notebook(chunks: Iterator[str], stream: io.BufferedIOBase, name: str) -> Any:
    notebook_json.check_size(os.fstat(stream.fileno()).st_size if stream.seekable() else 0, name)
    return notebook_json.load(chunks, name)


def _decode(stream: io.BufferedIOBase, name: str) -> Iterator[str]:
    try:
        data = stream.read(_CHUNK)
        if data.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=_Rejoined(data, stream))
            data = stream.read(_CHUNK)
        encoding = _encoding(data[:_SAMPLE])
        # Logs mix encodings, so bytes that are not UTF-8 are kept, to be read as Windows-1252.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        while data:
            yield decoder.decode(data)
            data = stream.read(_CHUNK)
        yield decoder.decode(b"", final=True)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _encoding(sample: bytes) -> str:
    for mark, encoding in _BOMS:
        if sample.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside nearly every letter.
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 3 > 10 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


class _Rejoined(io.RawIOBase):
    """A pipe cannot be rewound, so what was read from it is put back in front."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _outputs(notebook: Any, name: str) -> list[CellOutput]:
    """Only what the cells printed or raised: their code and prose may mention anything."""
    try:
        cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
        outputs = [
            CellOutput(position, _count(cell), "\n".join(map(_text, cell.get("outputs", ()))))
            for position, cell in enumerate(cells, 1)
        ]
    except (KeyError, TypeError, AttributeError):
        raise BadInput(f"{name} is not a notebook of format 4") from None
    return [output for output in outputs if output.text]


def _count(cell: dict[str, Any]) -> int | None:
    count = cell.get("execution_count")
    return count if isinstance(count, int) else None


def _text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        error = f"{output.get('ename', '')}: {output.get('evalue', '')}"
        return "\n".join([*output.get("traceback", ()), error])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
