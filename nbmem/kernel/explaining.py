"""Explaining a memory error, live or from text."""

from nbmem.kernel.session import Session
from nbmem.model.cells import CellRecord
from nbmem.model.explanation import Explanation


def is_memory_error(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def explain_error(session: Session, error: BaseException, record: CellRecord) -> Explanation | None:
    return explain(session, error)


def explain(session: Session, error: str | BaseException | None) -> Explanation | None:
    from nbmem.inquiry.explain_text import explain_text

    if error is None:
        return session.last_explanation
    return explain_text(error if isinstance(error, str) else f"{type(error).__name__}: {error}")
