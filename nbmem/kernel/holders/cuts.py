"""Which references `free` cuts, and what cutting each kind costs."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nbmem.heap import frames
from nbmem.heap.ledger import Account, HolderLedger
from nbmem.heap.no_trace import leaves_no_trace
from nbmem.heap.parts import Root
from nbmem.kernel.holders import roots, shell_caches, workers
from nbmem.kernel.holders.state import state_of
from nbmem.kernel.holders.walks import COMMAND_SECONDS, take_ledger
from nbmem.kernel.session import Session
from nbmem.model.findings import Target
from nbmem.model.holders import as_label, in_words
from nbmem.model.sizes import MIB, format_size
from nbmem.model.tally import RAM, Tally

_LARGE_OUTPUT = MIB
_RECHECK_SECONDS = 0.3
_OUTPUTS = "Cached outputs"


class Cut(NamedTuple):
    name: str
    cost: str
    forecast: Tally
    """What it returns, after the cuts before it."""
    perform: Callable[[], None]


class Plan(NamedTuple):
    ledger: HolderLedger
    cuts: list[Cut]
    """In the order to make them."""
    notes: list[str]
    gone: list[Account]


class Request(NamedTuple):
    names: Sequence[str]
    figures: bool
    targets: Sequence[Target] = ()
    """If there are any, other outputs and errors are left alone."""

    def includes(self, kind: str, execution_count: int | None = None) -> bool:
        return not self.targets or any(
            target.kind == kind and execution_count in (None, target.execution_count)
            for target in self.targets
        )


def plan_cuts(session: Session, request: Request) -> Plan:
    plan = _plan(session, take_ledger(session, COMMAND_SECONDS, libraries=False), request)
    if any(cut.name == _OUTPUTS for cut in plan.cuts):
        # An output that a library holds too would be lost for nothing.
        plan = _plan(session, take_ledger(session, COMMAND_SECONDS, with_finalizers=True), request)
    return plan


@leaves_no_trace
def _plan(session: Session, ledger: HolderLedger, request: Request) -> Plan:
    shell, (names, figures, _), has_errors = session.shell, request, request.includes("traceback")
    named = [a for a in ledger.accounts if a.kind == "variable" and a.name in names]
    errors = [a for a in ledger.accounts if a.kind == "traceback" and has_errors]
    plots = [a for a in ledger.accounts if a.kind == "figure" and figures]
    identities = {id(shell_caches.namespace(shell)[name]) for name in names}
    kept_by_run = (a for a in ledger.accounts if a.kind == "module" and a.root.variable in names)
    copies = [account for account in kept_by_run if account.identity in identities]
    going = [*named, *copies, *errors, *plots]
    outputs = [
        output
        for output in _outputs_to_drop(ledger, going, identities)
        if output.identity in identities or request.includes("output", output.execution_count)
    ]
    spared = {
        output: finalizer
        for output in outputs
        if output.identity not in identities
        if (finalizer := ledger.finalizer_run_by(output, [*going, *outputs]))
    }
    outputs = [output for output in outputs if output not in spared]
    cuts: list[Cut] = []
    gone: list[Account] = []

    def add(name: str, cost: str, accounts: list[Account], perform: Callable[[], None]) -> None:
        earlier = ledger.held_only_by(gone)
        gone.extend(accounts)
        cuts.append(Cut(name, cost, Tally(ledger.held_only_by(gone) - earlier), perform))

    if names:
        delete = functools.partial(_delete, session, names)
        add("Named variables", _are_gone(names), [*named, *copies], delete)
    if errors or (has_errors and _has_locals(session)):
        clear = functools.partial(_clear_errors, session, bool(errors))
        add("The last error's locals", "`%debug` loses its locals", errors, clear)
    if figures and (count := len(roots.figure_ids())):
        cost = "1 figure is closed" if count == 1 else f"{count:,} figures are closed"
        add("pyplot's figures", cost, plots, _close_figures)
    if outputs:
        drop = functools.partial(shell_caches.drop_outputs, shell, {a.identity for a in outputs})
        in_order = sorted(outputs, key=lambda account: account.execution_count or 0)
        add(_OUTPUTS, _are_gone([a.name for a in in_order]), outputs, drop)
    if request.includes("workers") and (idle := workers.idle_in_joblib(ledger)):
        forecast = Tally({(RAM, "data"): idle.in_workers})
        cost = "joblib starts new ones at its next call"
        cuts.append(Cut("joblib's idle workers", cost, forecast, workers.end_joblib_workers))
    notes = [_spared_note(*item) for item in spared.items()]
    return Plan(ledger, cuts, [*notes, *_staying_notes(ledger, request, gone)], gone)


def _staying_notes(ledger: HolderLedger, request: Request, gone: list[Account]) -> Iterator[str]:
    """Says what a request seems to cover, and does not."""
    for account in ledger.accounts:
        if 0 < len(set(account.candidates) & set(request.names)) < len(account.candidates):
            yield (
                f"{account.name} hold about {format_size(account.owned.ram)} between them. "
                "Deleting only some may return any part of that."
            )
    for account in (a for a in gone if a.kind == "variable" and a.reach.cluster):
        others = (a for a in ledger.accounts if a not in gone and a.reach.cluster)
        masks = [mask for mask in ledger.remote.values() if mask & account.bit]
        if names := [as_label(a.name) for a in others if any(mask & a.bit for mask in masks)]:
            yield f"What `{account.name}` shares with {in_words(names)} stays on the cluster."
    figures = [a for a in ledger.accounts if a.kind == "figure" or a.is_plot]
    staying = [account for account in figures if account not in gone]
    size = ledger.held_only_by([*gone, *figures]).size - ledger.held_only_by(gone).size
    names = [account.name for account in staying if account.kind == "variable"]
    if request.figures and names and size >= _LARGE_OUTPUT:
        yield (
            f"Closing figures does not return the {format_size(size)} that variables keep too: "
            f"`%nbmem free {' '.join(names)} --figures` does."
        )


def _spared_note(output: Account, finalizer: str) -> str:
    return (
        f"{as_label(output.name)} was kept, with {format_size(output.reach.size)}: dropping its "
        f"`{finalizer}` may delete files or end processes. If that is fine, run "
        f"`done = {output.name}` and then `%nbmem free done`."
    )


def _outputs_to_drop(
    ledger: HolderLedger, going: list[Account], identities: set[int]
) -> list[Account]:
    """Returns the outputs that are a deleted variable's value, or that alone keep much memory."""
    outputs = [account for account in ledger.accounts if account.kind == "output"]
    idle = ledger.parts_held_only_by([*outputs, *going], lambda pool: pool.size)
    return [a for a in outputs if a.identity in identities or idle.get(a.bit, 0) >= _LARGE_OUTPUT]


def _are_gone(names: Sequence[str]) -> str:
    return f"{in_words(map(as_label, names), most=8)} {'is' if len(names) == 1 else 'are'} gone"


def _delete(session: Session, names: Sequence[str]) -> None:
    for name in names:
        shell_caches.delete_variable(session.shell, name)


def _has_locals(session: Session) -> bool:
    """A cell's own frame has none, and neither has one that was cleared before."""
    entries = (entry for error in roots.kept_errors(session) for entry in error.entries[1:])
    return any(frames.locals_of(entry.tb_frame) for entry in entries)


def _clear_errors(session: Session, were_large: bool) -> None:
    entries = [entry for error in roots.kept_errors(session) for entry in error.entries]
    frames.clear(frames.frames_kept_by(entries))
    del entries
    state_of(session).errors_cleared += 1
    if were_large:
        # An error can hold data itself, as `AttributeError.obj` does, and a frame its closure.
        ledger = take_ledger(session, _RECHECK_SECONDS, libraries=False, is_suspect=_is_error)
        if any(a.kind == "traceback" and a.reach.size >= MIB for a in ledger.accounts):
            shell_caches.forget_errors(session.shell)


def _is_error(root: Root) -> bool:
    return root.kind == "traceback"


def _close_figures() -> None:
    sys.modules["matplotlib._pylab_helpers"].Gcf.destroy_all()
