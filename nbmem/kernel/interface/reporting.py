"""`%nbmem report FILE`."""

import time
from pathlib import Path

from nbmem.faults import FaultBoundary
from nbmem.inquiry.report_file import ReportFile
from nbmem.inquiry.samples import samples_in, timeline
from nbmem.journal.reader import read_entries
from nbmem.kernel.holders import listing
from nbmem.kernel.session import Session
from nbmem.model.holders import Holder
from nbmem.model.report import FORMAT, Report, StatusSample

_MAX_HOLDERS = 50


def write(session: Session, name: str) -> Path:
    file, status, now = ReportFile(name), session.status(), time.time()
    samples = [*samples_in(read_entries(session.journal)), StatusSample(now, status)]
    cells, notebook = tuple(session.history.records()), session.identity.notebook
    file.write(
        Report(
            format=FORMAT,
            notebook=notebook,
            created=now,
            status=status,
            timeline=timeline(samples),
            cells=cells,
            holders=largest_holders(session),
        )
    )
    return file.path


def largest_holders(session: Session) -> tuple[Holder, ...]:
    with FaultBoundary("looking for what holds memory"):
        return tuple(listing.top(session)[:_MAX_HOLDERS])
    return ()
