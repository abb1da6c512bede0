"""What is remembered about holders from cell to cell. An ordinary cell costs one regex."""

from __future__ import annotations

import re
import sys
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nbmem.heap.ledger import HolderLedger
    from nbmem.heap.paths import Marks
    from nbmem.kernel.holders.deletions import Deletion
    from nbmem.kernel.holders.listed_holders import ListedHolders
    from nbmem.kernel.session import Session
    from nbmem.model.cells import CellRecord
    from nbmem.model.findings import Finding
    from nbmem.model.holders import Growth

_MAY_DELETE = re.compile(r"(?m)\bx?del\b|= ?None *(?:$|[;#])")
_REMEMBERED_DELETIONS = 20


class LastError(NamedTuple):
    error: int
    """Its id: keeping the error itself would keep its frames alive."""
    execution_count: int | None


class HolderState:
    def __init__(self, session: Session) -> None:
        self.ledger: HolderLedger | None = None
        """From the latest walk."""
        self.made_in: dict[tuple[str, int], int] = {}
        """The flagged cell after which each holder, by name and id, was first seen."""
        self.deleted: dict[str, Marks] = {}
        """Large objects that outlived their names, so that `why` can still be asked."""
        self.size_when_released: int | None = None
        self.size_at_load = session.memory().committed
        self.modules_at_load = len(sys.modules)
        self.before_error: tuple[int | None, HolderLedger] | None = None
        """The cell of the error that the latest one replaced, and the last walk before that."""
        self._session = session
        self._failure: LastError | None = None
        self._deletion: Deletion | None = None
        self._culprits: tuple[float, tuple[Growth, ...]] | None = None

    @cached_property
    def listed(self) -> ListedHolders:
        from nbmem.kernel.holders.listed_holders import ListedHolders

        return ListedHolders(self._session)

    def before_cell(self, source: str) -> None:
        self._deletion = None
        if ("del" in source or "None" in source) and _MAY_DELETE.search(source):
            from nbmem.kernel.holders.deletions import foresee

            self._deletion = foresee(self._session, source)
            if self._deletion and self.ledger:
                self.listed.update(deleting=self._deletion.effects.deleted)

    def after_cell(self, record: CellRecord) -> Finding | None:
        self._note_failure(record)
        if self.ledger:
            self.listed.update()
        deletion, self._deletion = self._deletion, None
        if deletion is None:
            return None
        from nbmem.kernel.holders.deletions import review

        finding = review(self._session, deletion, record)
        if finding:
            self.remember_deleted(deletion.marks)
        return finding

    def culprits(self, record: CellRecord) -> tuple[Growth, ...]:
        from nbmem.kernel.holders.culprits import find_culprits

        self._note_failure(record)
        if self._culprits is None or self._culprits[0] != record.started:
            self._culprits = record.started, find_culprits(self._session, self, record)
        return self._culprits[1]

    def cell_of_error(self, error: BaseException) -> int | None:
        failure = self._failure
        return failure.execution_count if failure and failure.error == id(error) else None

    def remember_deleted(self, marks: dict[str, Marks]) -> None:
        self.deleted = dict([*self.deleted.items(), *marks.items()][-_REMEMBERED_DELETIONS:])

    def _note_failure(self, record: CellRecord) -> None:
        if record.status == "error":
            failure = LastError(id(vars(sys).get("last_value")), record.execution_count)
            if failure != self._failure:
                earlier, self._failure = self._failure, failure
                self.before_error = (
                    (earlier.execution_count, self.ledger) if earlier and self.ledger else None
                )
