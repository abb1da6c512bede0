"""Reading the notebook that `nbmem run` executes. Only what running it needs has to be valid."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from nbmem.inquiry.log_files import read_notebook_json
from nbmem.model.errors import BadInput

_PROSE_TYPES = ("markdown", "raw", "heading", "html", "plaintext")
_UNDECODED = re.compile("[\udc80-\udcff]")
_SKIP_TAG = "skip-execution"  # these two are nbclient's
_MAY_FAIL_TAG = "raises-exception"


class CodeCell(NamedTuple):
    source: str
    id: str | None
    may_fail: bool


class NotebookFile(NamedTuple):
    path: Path
    kernel: str | None
    language: str | None
    cells: list[CodeCell]
    """Those that will run."""


def read_notebook(name: str) -> NotebookFile:
    path = Path(name).expanduser().absolute()
    data = _read_json(path, name)
    version = data.get("nbformat") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise BadInput(f"{name} is not a notebook: its JSON has no whole number under nbformat")
    if version not in (2, 3, 4):
        raise BadInput(f"{name} has nbformat {version}; nbmem reads 2, 3 and 4")
    try:
        sheets = [data] if version == 4 else data["worksheets"]
        cells = [_code_cell(cell) for sheet in sheets for cell in _listed(sheet["cells"])]
        metadata = data.get("metadata") or {}
        spec, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
        kernel, language = _text(spec.get("name") or ""), _text(info.get("name") or "")
    except KeyError as error:
        raise BadInput(f"{name} is not a valid notebook: the field {error} is missing") from None
    except (TypeError, AttributeError):
        raise BadInput(f"{name} is not a valid notebook: a field has the wrong type") from None
    return NotebookFile(path, kernel or None, language or None, list(filter(None, cells)))


def _read_json(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as stream:
            return read_notebook_json(stream, name)
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None


def _code_cell(cell: dict[str, Any]) -> CodeCell | None:
    if cell["cell_type"] in _PROSE_TYPES:
        return None
    if cell["cell_type"] != "code":
        # Skipping it would pass a budget with code that never ran.
        raise BadInput(f"the notebook has a cell of the unknown type {cell['cell_type']!r}")
    source = _text(cell["input"] if "input" in cell else cell["source"])
    metadata = cell.get("metadata") or {}
    tags = metadata.get("tags") or ()
    if _SKIP_TAG in tags or not source.strip():
        return None
    cell_id = cell.get("id") or metadata.get("id")  # the second is Colab's
    if _UNDECODED.search(source):
        raise BadInput("the notebook has a cell that is not UTF-8 text")
    return CodeCell(source, str(cell_id) if cell_id else None, _MAY_FAIL_TAG in tags)


def _text(value: Any) -> str:
    """Text is stored whole, or as a list of lines, which older formats did not terminate."""
    if isinstance(value, str):
        return value
    lines = _listed(value)
    return ("" if any(line.endswith("\n") for line in lines) else "\n").join(lines)


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value
