"""Writes a report in the format that the file's extension names."""

import os
from pathlib import Path

from nbmem.model.errors import BadInput
from nbmem.model.report import Report
from nbmem.render.reports import FORMATS
from nbmem.system import saving


class ReportFile:
    """A report's destination, checked before the work begins so that a bad name costs nothing."""

    def __init__(self, name: str) -> None:
        extension = os.path.splitext(name)[1].lower()
        if extension not in FORMATS:
            raise BadInput(f"a report's name must end in .html, .json or .csv, not {name!r}")
        self._render = FORMATS[extension]
        self.path: Path = saving.destination(name)

    def write(self, report: Report) -> None:
        # A cell's source may hold half of a surrogate pair, which UTF-8 cannot encode.
        saving.save(self.path, self._render(report).encode(errors="replace"))
