"""The kernel's half of `nbmem run`, which calls these between cells, in silent requests.

Answers go through a file, since the notebook may redirect output or replace the formatters.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nbmem.kernel.hooks import tracker
from nbmem.kernel.interface import reporting
from nbmem.kernel.measuring.meter import Span
from nbmem.kernel.session import current
from nbmem.model.cells import build_record


class _Start(NamedTuple):
    time: float
    span: Span
    tracker: tracker.Tracker | None
    cells_logged: int


_start: _Start | None = None


def answer(question: str, file: str) -> None:
    reply = {"begin": _begin, "measure": _measure, "conclude": _conclude}[question]()
    Path(file).write_text(json.dumps(reply), encoding="ascii")


def _begin() -> dict[str, Any]:
    session = current()
    session.shell.extension_manager.load_extension("nbmem")
    status = session.status()
    session.meter.is_always_exact = True
    _prepare_for_cell()
    return {"journal": str(session.journal), "status": status.to_dict()}


def _prepare_for_cell() -> None:
    """A notebook that turns nbmem off does not escape its budget."""
    global _start
    session = current()
    if tracker.active is None:
        session.shell.extension_manager.load_extension("nbmem")
        tracker.start(session)
        session.status()  # waits for the new watchdog
    _start = _Start(time.time(), session.meter.begin(), tracker.active, session.history.count)


def _measure() -> dict[str, Any]:
    session = current()
    assert _start
    if session.history.count > _start.cells_logged and tracker.active is _start.tracker:
        [record] = session.history.latest(1)
        session.meter.discard(_start.span)
    else:
        # Tracking was off for a part of the cell, and with it the watchdog that sees workers.
        with session.watchdog():
            measured = session.meter.end(_start.span)
        record = replace(
            build_record(((None, None, "", _start.time), "ok", measured)), tree_peak=None
        )
    _prepare_for_cell()
    return record.to_dict()


def _conclude() -> dict[str, Any]:
    session = current()
    holders = [holder.to_dict() for holder in reporting.largest_holders(session)]
    return {"status": session.status().to_dict(), "holders": holders}
