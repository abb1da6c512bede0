"""The newest figures in a journal, for whoever must not ask the kernel or its watchdog."""

from pathlib import Path

from nbmem.journal.reader import read_tail
from nbmem.journal.validation import is_valid
from nbmem.model.readings import Status


def latest_status(path: Path) -> Status | None:
    """Returns the latest status; None before the first sample and once tracking has ended."""
    for entry in filter(is_valid, reversed(read_tail(path))):
        if entry.kind in ("sample", "end", "death"):
            return Status.from_dict(entry.data) if entry.kind == "sample" else None
    return None
