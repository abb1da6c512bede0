"""Appending to a journal, and keeping it under its cap."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbmem.journal import store
from nbmem.journal.compaction import compacted
from nbmem.journal.entries import FORMAT, Entry, Kind, encode
from nbmem.journal.reader import read_tail
from nbmem.model.life import Identity
from nbmem.model.sizes import MIB

MAX_SIZE = 12 * MIB


class JournalWriter:
    """Raises OSError when the disk does, and may be used again afterwards."""

    def __init__(self, path: Path, identity: Identity, max_size: int = MAX_SIZE) -> None:
        self._path = path
        self._header = {"format": FORMAT, **identity.to_dict()}
        self._max_size = max_size
        self._number = 0
        self._descriptor: int | None = None

    def append(self, items: Iterable[tuple[Kind, float, Any]]) -> None:
        batch = list(items)
        if self._descriptor is not None and os.fstat(self._descriptor).st_nlink == 0:
            self.close()  # someone emptied the folder
        if self._descriptor is None:
            self._descriptor = self._open()
            batch.insert(0, ("header", batch[0][1], self._header))
        lines = [encode(Entry(self._number + i, *item)) for i, item in enumerate(batch, 1)]
        self._number += len(lines)
        try:
            with open(self._descriptor, "ab", closefd=False) as file:
                file.writelines(lines)
            if os.fstat(self._descriptor).st_size > self._max_size:
                self._compact()
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        """A restarted watchdog goes on in the same file, whose last line may be torn."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store.prune(self._path.parent)
        self._number = max([self._number, *(entry.number for entry in read_tail(self._path, MIB))])
        with open(self._path, "a+b", opener=_open_private) as file:
            if file.seek(max(0, file.tell() - 1)) and file.read() != b"\n":
                file.write(b"\n")
        return _open_private(self._path, os.O_WRONLY | os.O_APPEND)

    def _compact(self) -> None:
        scratch = self._path.with_suffix(".tmp")
        try:
            with open(scratch, "wb", opener=_open_private) as file:
                file.writelines(map(encode, compacted(self._path, self._max_size * 2 // 3)))
            self.close()
            scratch.replace(self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                scratch.unlink()
        self._descriptor = _open_private(self._path, os.O_WRONLY | os.O_APPEND)


def _open_private(path: str | Path, flags: int) -> int:
    # Journals hold cells' source.
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
