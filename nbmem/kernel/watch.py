"""`nbmem.watch()`: the record of one block of code."""

import contextlib
import time

from nbmem.kernel import session
from nbmem.model.cells import CellRecord, build_record
from nbmem.watchdog import protocol


class Watch:
    """A context manager. Once the block has ended, `record` tells what it did."""

    def __init__(self, source: str = "") -> None:
        self._source = source
        self._record: CellRecord | None = None

    @property
    def record(self) -> CellRecord:
        if self._record is None:
            raise RuntimeError("the record is ready once the `with nbmem.watch()` block has ended")
        return self._record

    def __enter__(self) -> "Watch":
        self._session = current = session.current()
        with contextlib.ExitStack() as stack:
            stack.enter_context(current.watchdog())
            is_outermost = not current.meter.is_measuring
            self._cell = (None, None, self._source, time.time())
            self._span = span = current.meter.begin()
            current.meter.make_exact(span)
            if is_outermost:
                current.link.send((protocol.STARTED, 0, None, span.since, 0, None))
                stack.callback(current.link.send, (protocol.ENDED, None))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._session is session.current():  # a forked child leaves the block too
            with self._cleanup:
                measured = self._session.meter.end(self._span, timeline=True)
                self._record = build_record((self._cell, "error" if kind else "ok", measured))
