"""Text files as people bring them: in any common encoding, gzipped or not."""

import gzip
import io
import json
import re
import statistics
import zlib
from collections.abc import Iterator

from nbmem.model.errors import BadInput

_CHUNK = 1 << 20
_SAMPLE = 1 << 13
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f\x7f]")


def read_text(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Yields it in chunks. Raises `BadInput` if it is empty, binary or unreadable."""
    is_blank = True
    try:
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream))
        encoding = _encoding(stream.peek(_SAMPLE)[:_SAMPLE])
        # Logs mix encodings, so bytes that are not UTF-8 are kept, to be read as Windows-1252.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        text = io.TextIOWrapper(stream, encoding, errors, newline="")
        while chunk := text.read(_CHUNK):
            if is_blank and _is_binary(chunk[:_SAMPLE]):
                raise BadInput(f"{name} is a binary file, not a log or a notebook")
            is_blank = is_blank and chunk.isspace()
            yield chunk
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if is_blank:
        raise BadInput(f"{name} is empty")


def _encoding(sample: bytes) -> str:
    """JSON's rule judges by four bytes of ASCII, which a log need not start with."""
    if (marked := json.detect_encoding(sample)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    fours = filter(any, re.findall(b"(?s)....", sample))
    return statistics.mode([*map(json.detect_encoding, fours), "utf-8"])


def _is_binary(sample: str) -> bool:
    return len(_CONTROL.findall(sample)) > len(sample) / 30 or sample.count("\0") > len(sample) / 4
