"""`%%memwatch` and `%memwatch`: always report on a cell or a statement."""

import argparse
import ast
import keyword
import threading
import time
from collections.abc import Sequence
from typing import Any

from nbmem import options
from nbmem.kernel import extension, output
from nbmem.kernel.faults import Boundary
from nbmem.kernel.session import Session
from nbmem.kernel.watch import Watch
from nbmem.model.cells import CellRecord
from nbmem.model.errors import BadInput
from nbmem.model.findings import Finding
from nbmem.render.views import cells


class Memwatch:
    """One request for a report. `start` and `stop` enclose the user's code."""

    def __init__(self, session: Session, line: str) -> None:
        self._session = session
        self._args = _parse(line)

    def start(self) -> None:
        session = self._session
        if self._args.limit:
            if not (session.tracker and session.tracker.open_cell):
                raise BadInput("--limit works only inside a cell")
            session.link.ask(time.monotonic(), patience=3)  # it may still be starting
            session.tracker.guard.bind(self._args.limit.of(session.limits.read(0).limit))

    def stop(self) -> None:
        """May be called more than once."""

    def report(self, record: CellRecord, flags: Sequence[Finding]) -> CellRecord:
        if self._args.name and self._session.shell:
            self._session.shell.user_ns[self._args.name] = record
        output.show(self._session, cells.report(record, flags), output.flag_actions(flags))
        return record


def watch_rest_of_cell(session: Session, line: str) -> None:
    """The hooks report on the cell when it ends, so its code runs exactly as it would have."""
    memwatch = Memwatch(session, line)
    if session.tracker is None:
        extension.start_tracking(session, for_one_cell=True)
    open_cell = session.tracker and session.tracker.open_cell
    if not open_cell or threading.current_thread() is not threading.main_thread():
        raise BadInput("this request is silent or in a subshell; use `with nbmem.watch()` there")
    memwatch.start()
    open_cell.memwatch = memwatch


def watch_statement(
    session: Session, statement: str, local_names: dict[str, Any], line: str = ""
) -> object:
    """Run it in the caller's scope, and return its value if it ends in an expression."""
    __tracebackhide__ = True
    shell: Any = session.shell
    if not statement.strip() or statement.lstrip().startswith(("--", "-o ")):
        raise BadInput("%memwatch takes a statement; options belong to %%memwatch")
    source = shell.transform_cell(statement)
    filename = shell.compile.cache(source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    body = compile(tree, filename, "exec")
    value = compile(ast.Expression(last.value), filename, "eval") if last else "None"
    memwatch, watch = Memwatch(session, line), Watch(statement)
    memwatch.start()
    try:
        with watch:
            exec(body, shell.user_global_ns, local_names)
            return eval(value, shell.user_global_ns, local_names)
    finally:
        with Boundary("showing a result"):
            memwatch.stop()
            memwatch.report(watch.record, ())


def _parse(line: str) -> argparse.Namespace:
    args = options.memwatch_parser().parse_args(options.join_units(options.split(line)))
    if args.name is not None and (not args.name.isidentifier() or keyword.iskeyword(args.name)):
        raise BadInput(f"-o needs a variable's name, not {args.name!r}")
    return args
