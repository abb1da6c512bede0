"""The kernel's half of `nbmem run`, which calls these between cells, in silent requests.

Answers go through a file, since the notebook may redirect output or replace the formatters.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nbmem.kernel import extension
from nbmem.kernel.hooks.tracker import Tracker
from nbmem.kernel.interface import reporting
from nbmem.kernel.measuring.meter import Span
from nbmem.kernel.session import current
from nbmem.model.cells import CellRecord
from nbmem.model.life import RunningCell


class _Start(NamedTuple):
    time: float
    span: Span
    tracker: Tracker | None
    previous: CellRecord | None


_start: _Start | None = None


def answer(question: str, file: str) -> None:
    reply = {"begin": _begin, "measure": _measure, "conclude": _conclude}[question]()
    Path(file).write_text(json.dumps(reply), encoding="ascii")


def _begin() -> dict[str, Any]:
    session = current()
    shell: Any = session.shell
    shell.extension_manager.load_extension("nbmem")
    status = session.status()
    _prepare_for_cell()
    return {"journal": str(session.journal), "status": status.to_dict()}


def _prepare_for_cell() -> None:
    """A notebook that turns nbmem off does not escape its budget."""
    global _start
    session = current()
    if session.tracker is None:
        shell: Any = session.shell
        shell.extension_manager.load_extension("nbmem")
        extension.start_tracking(session)
        session.status()  # waits for the new watchdog
    previous = session.history[-1] if session.history else None
    _start = _Start(time.time(), session.meter.begin(), session.tracker, previous)


def _measure() -> dict[str, Any]:
    session = current()
    assert _start
    record = session.history[-1] if session.history else None
    if record and record is not _start.previous and session.tracker is _start.tracker:
        session.meter.discard(_start.span)
    else:
        # Tracking was off for a part of the cell, and with it the watchdog that sees workers.
        with session.watchdog():
            record = session.meter.end(_start.span, RunningCell(None, None, "", _start.time), "ok")
        record = replace(record, tree_peak=None)
    _prepare_for_cell()
    return record.to_dict()


def _conclude() -> dict[str, Any]:
    session = current()
    holders = [holder.to_dict() for holder in reporting.largest_holders(session)]
    return {"status": session.status().to_dict(), "holders": holders}
