"""Finds the journal of a kernel that died, and has it examined."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from nbmem.journal import store
from nbmem.journal.ending import last_entry, last_moments
from nbmem.journal.entries import FORMAT
from nbmem.journal.reader import Header, needs_newer_nbmem, read_header
from nbmem.model.life import Identity
from nbmem.model.postmortem import PostMortem
from nbmem.system.backends import backend, is_running

_SILENT_SECONDS = 50  # three of the watchdog's heartbeats
_WITNESS_SECONDS = 1.0


def is_alive(path: Path, identity: Identity) -> bool:
    """Whether the journal's kernel still runs. Another machine's is judged by its heartbeat."""
    if identity.machine == backend.machine_id():
        return is_running(identity.pid, identity.pid_started)
    last = last_entry(path)
    if last is None or last.kind in ("death", "end"):
        return False
    return time.time() < last.time + _SILENT_SECONDS


def of_journal(path: Path) -> PostMortem | None:
    """Returns the postmortem of a kernel that is no longer alive; None if it ended normally."""
    if (header := read_header(path)) and header.is_later:
        raise needs_newer_nbmem(path, header.format)
    last = last_entry(path)
    # The watchdog may be writing its last entry at this very moment.
    while (
        last
        and last.kind not in ("death", "end")
        and 0 <= time.time() - last.time < _WITNESS_SECONDS
    ):
        time.sleep(0.05)
        last = last_entry(path)
    moments = last_moments(path) if last and last.kind != "end" else None
    if moments is None:
        return None
    from nbmem.diagnosis.postmortem import examine

    return examine(moments)


def of_predecessor(own: Identity) -> PostMortem | None:
    """Returns the postmortem of the kernel that ran this notebook before, if it died."""
    for path, other in _journals():
        is_self = (other.pid, other.pid_started) == (own.pid, own.pid_started)
        is_restart = own.kernel_id is not None and own.kernel_id == other.kernel_id
        if not is_self and (
            is_restart or (_share_notebook(own, other) and not is_alive(path, other))
        ):
            return of_journal(path)
    return None


def latest(notebook: str | None = None) -> PostMortem | None:
    """The newest death after which no kernel of that notebook has ended normally."""
    settled: list[Identity] = []
    for path, identity in _journals():
        if notebook and not _is_for(identity, notebook):
            continue
        if is_alive(path, identity) or any(_are_related(identity, later) for later in settled):
            continue
        if report := of_journal(path):
            return report
        settled.append(identity)
    return None


def unreadable_journals() -> list[tuple[Path, Header]]:
    """Returns the journals whose header is damaged or in a later format."""
    return [(path, header) for path, header in _headers() if not _identity(header)]


def _journals() -> Iterator[tuple[Path, Identity]]:
    return ((path, identity) for path, header in _headers() if (identity := _identity(header)))


def _headers() -> Iterator[tuple[Path, Header]]:
    return ((path, header) for path in store.journals() if (header := read_header(path)))


def _identity(header: Header) -> Identity | None:
    return header.identity if header.format == FORMAT or header.is_later else None


def _is_for(identity: Identity, notebook: str) -> bool:
    recorded = os.path.join(identity.folder or "", identity.notebook or "")
    return "\0" not in recorded and os.path.realpath(recorded) == os.path.realpath(notebook)


def _are_related(one: Identity, other: Identity) -> bool:
    return bool(one.kernel_id and one.kernel_id == other.kernel_id) or _share_notebook(one, other)


def _share_notebook(one: Identity, other: Identity) -> bool:
    if one.notebook is None:
        is_terminal = one.kernel_id is None and other.kernel_id is None
        return is_terminal and one.folder == other.folder
    # A new Untitled.ipynb is not the one that was renamed.
    is_same_file = len({one.notebook_inode, other.notebook_inode} - {None}) <= 1
    is_same_place = os.path.isabs(one.notebook) or one.folder == other.folder
    return one.notebook == other.notebook and is_same_place and is_same_file
