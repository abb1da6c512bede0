"""The hooks around every cell. For an ordinary cell they do very little."""

from __future__ import annotations

import ast
import sys
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nbmem.kernel import front_end
from nbmem.kernel.faults import FaultBoundary
from nbmem.kernel.guard.guard import Guard
from nbmem.kernel.hooks.import_watch import ImportWatch
from nbmem.kernel.hooks.review import Review
from nbmem.model.life import RunningCell
from nbmem.watchdog import protocol

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbmem.kernel.interface.memwatch import Memwatch
    from nbmem.kernel.measuring.meter import Span
    from nbmem.kernel.session import Session
    from nbmem.watchdog.launch import Connection

_NOT_WORK = ("%", "#", "import nbmem", "get_ipython()")

_WALKING = FaultBoundary("looking for what holds memory")
_STARTING = FaultBoundary("starting to measure a cell")
_ENDING = FaultBoundary("measuring a cell")
_IMPORTING = FaultBoundary("measuring an import")


@dataclass(slots=True)
class OpenCell:
    cell: RunningCell
    span: Span
    earlier_error: int
    """The id of `sys.last_value`: keeping the error itself would keep its frames alive."""
    memwatch: Memwatch | None = None


class _Interrupter(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.Module:
        return ast.parse("raise KeyboardInterrupt")


_INTERRUPTER = _Interrupter()


class Tracker:
    def __init__(self, session: Session, shell: InteractiveShell, for_one_cell: bool) -> None:
        self.open_cell: OpenCell | None = None
        self.guard = Guard(session, shell)
        self._session = session
        self._shell = shell
        self._for_one_cell = for_one_cell
        self._review = Review(session)
        self._imports = ImportWatch(self._before_import, self._after_import)
        self._size_before_import = 0
        self._main_thread = threading.main_thread().ident
        self._depth = 0
        self._next_count = shell.execution_count

    def start(self) -> None:
        session = self._session
        session.tracker = self
        self.guard.install()
        session.link.on_connection = self._on_connection
        session.link.start(protocol.Hello(session.identity, session.journal))
        self._imports.install()
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._imports.remove()
        if open_cell := self.open_cell:
            self._session.meter.discard(open_cell.span)
            if open_cell.memwatch:
                open_cell.memwatch.stop()
        self._session.link.stop()
        self._session.link.on_connection = lambda connection: None
        self.guard.remove()
        self._session.tracker = self.open_cell = None

    def adopt_running_cell(self) -> None:
        """Track the rest of the cell that turned nbmem on, if it holds other code."""
        result = self._shell.displayhook.exec_result
        if result and result.info and not result.info.silent:
            lines = [line.strip() for line in result.info.raw_cell.splitlines()]
            has_code = any(line and not line.startswith(_NOT_WORK) for line in lines)
            if has_code or self._for_one_cell:
                self._next_count = result.execution_count
                self._depth += 1
                self._begin(result.info)

    def _before(self, info: Any) -> None:
        # Subshells fire the hooks on their own threads, beside the cell that is being measured.
        if threading.get_ident() != self._main_thread:
            return
        self._depth += 1
        if self._depth == 1:
            try:
                self._begin(info)
            except KeyboardInterrupt:  # IPython would print it, and run the cell all the same
                self._shell.ast_transformers.append(_INTERRUPTER)
                if self.open_cell is None:
                    self._open(info)

    def _begin(self, info: Any) -> None:
        with _WALKING:
            if self._session.holders:
                self._session.holders.before_cell(info.raw_cell)
        self._open(info)

    def _open(self, info: Any) -> None:
        with _STARTING:
            # `shell.execution_count` is already one ahead here on IPython 9.
            count = self._next_count if info.store_history else None
            cell_id = front_end.cell_id(self._shell, info)
            cell = RunningCell(count, cell_id, info.raw_cell, time.time())
            span = self._session.meter.begin()
            self.open_cell = OpenCell(cell, span, id(getattr(sys, "last_value", None)))
            self.guard.arm(cell, span)

    def _after(self, result: Any) -> None:
        self._next_count = self._shell.execution_count
        # A blank cell, and the one that loaded nbmem, end without having begun.
        is_blank = result and result.info and not (result.info.raw_cell or "").strip()
        if is_blank or not self._depth or threading.get_ident() != self._main_thread:
            return
        self._depth -= 1
        if _INTERRUPTER in self._shell.ast_transformers:
            self._shell.ast_transformers.remove(_INTERRUPTER)
        if self._depth == 0 and (open_cell := self.open_cell):
            self.open_cell = None
            with _ENDING:
                self._finish(open_cell, _error_of(result, open_cell.earlier_error))
            if self._for_one_cell and self._session.tracker is self:
                self.stop()

    def _finish(self, open_cell: OpenCell, error: BaseException | None) -> None:
        session, memwatch = self._session, open_cell.memwatch
        self.guard.disarm(has_failed=error is not None)
        if memwatch:
            memwatch.stop()
        try:
            record = session.meter.end(
                open_cell.span, open_cell.cell, "ok" if error is None else "error", bool(memwatch)
            )
            record = self._review.conclude(record, error, self.guard, memwatch)
        except BaseException:
            session.link.send(protocol.Ended())
            raise
        source = record.source[: protocol.MAX_FINISHED_SOURCE]
        is_brief = source == record.source and not record.timeline
        session.link.send(record if is_brief else replace(record, source=source, timeline=()))
        session.history.append(record)
        while len(session.history) > session.settings.history_size:
            session.history.popleft()

    def _on_connection(self, connection: Connection | None) -> None:
        self._session.meter.on_new_watchdog()
        self.guard.on_new_watchdog(
            connection.dumps.number if connection and connection.dumps else None
        )
        if connection and self._session.ram_limit:
            connection.events.send(protocol.RamLimit(self._session.ram_limit))

    def _before_import(self) -> None:
        with _IMPORTING:
            self._size_before_import = self._session.memory().committed
            self.guard.on_import(is_running=True)

    def _after_import(self) -> None:
        with _IMPORTING:
            taken = self._session.memory().committed - self._size_before_import
            self._session.meter.imports += max(0, taken)
            self.guard.on_import(is_running=False)


def _error_of(result: Any, earlier_error: int) -> BaseException | None:
    """Under `%run`, `%%capture` and an older `%%time`, only `sys.last_value` knows."""
    latest = getattr(sys, "last_value", None)
    candidates = [result.error_in_exec, result.error_before_exec] if result else []
    for error in (*candidates, latest if id(latest) != earlier_error else None):
        if isinstance(error, BaseException):
            return error
    return None
