"""A notebook's JSON, without its images and other rich outputs."""

import json
import re
from collections.abc import Iterable
from typing import Any

from nbmem.model.errors import BadInput
from nbmem.model.sizes import MIB, format_size

MAX_SIZE = 512 * MIB

_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


def check_size(size: int, name: str) -> None:
    if size > MAX_SIZE:
        raise BadInput(
            f"{name} is larger than {format_size(MAX_SIZE)}, the most that nbmem reads of a "
            "notebook; clear its outputs"
        )


def load(chunks: Iterable[str], name: str) -> Any:
    """It needs about the file's size in RAM.

    The streaming parsers refuse NaN or half a surrogate pair, which saved notebooks do have.
    """
    text, size = "", 0
    for chunk in chunks:
        check_size(size := size + len(chunk), name)
        # One emoji would make every character of the text take four bytes.
        text += chunk if chunk.isascii() else _NOT_ASCII.sub(_escaped, chunk)
    if not text or text.isspace():
        raise BadInput(f"{name} is empty")
    try:
        return json.loads(text, object_hook=_without_rich_data)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{name} is not a notebook: its JSON is broken at line {error.lineno}"
        ) from None
    except ValueError:
        raise BadInput(f"{name} is not a notebook: a number in it is too long") from None
    except RecursionError:
        raise BadInput(f"{name} is not a notebook: its JSON is nested too deeply") from None


def _escaped(match: re.Match[str]) -> str:
    return json.dumps(match[0])[1:-1]


def _without_rich_data(item: dict[str, Any]) -> dict[str, Any]:
    """Called for each object as soon as it is parsed, so only one output is ever held."""
    return {key: value for key, value in item.items() if "/" not in key or key == "text/plain"}
