"""The records of the cells that ran. Most are never read, so they are built only when asked for."""

import itertools
from collections import deque

from nbmem.model.cells import CellRecord, RawRecord, build_record


class CellLog:
    def __init__(self) -> None:
        self.count = 0
        """Of all that were ever added."""
        self._entries: deque[RawRecord | CellRecord] = deque()

    def add(self, entry: RawRecord | CellRecord, most: int) -> None:
        self.count += 1
        self._entries.append(entry)
        while len(self._entries) > most:
            self._entries.popleft()

    def records(self) -> list[CellRecord]:
        """Returns the records, oldest first."""
        return list(map(build_record, list(self._entries)))  # a subshell's cell may end meanwhile

    def latest(self, count: int) -> list[CellRecord]:
        """Returns the latest records, newest first."""
        return list(map(build_record, list(itertools.islice(reversed(self._entries), count))))

    def failed(self) -> set[int | None]:
        """The execution counts of the cells that raised an error, which are never left raw."""
        records = (entry for entry in list(self._entries) if isinstance(entry, CellRecord))
        return {record.execution_count for record in records if record.status == "error"}
