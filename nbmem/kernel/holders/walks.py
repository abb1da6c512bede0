"""Walks of this notebook's heap. What they return refers to none of the user's objects."""

import time
from collections.abc import Callable, Collection

from nbmem import frameworks
from nbmem.heap import finalizers
from nbmem.heap.access_paths import resolve
from nbmem.heap.graph import Graph
from nbmem.heap.ledger import Account, HolderLedger
from nbmem.heap.no_trace import leaves_no_trace
from nbmem.heap.parts import Root
from nbmem.heap.paths import Marks, Path, Search, mark, paths_to
from nbmem.heap.walk import Key, Walk
from nbmem.kernel.holders import shell_caches
from nbmem.kernel.holders.roots import Roots
from nbmem.kernel.session import Session
from nbmem.model.gpus import Device, index_of
from nbmem.model.holders import Holder, OnGpu
from nbmem.model.tally import Tally

COMMAND_SECONDS = 1.6
"""For a command that the user waits for."""

MOST_ACCOUNTS = 200
"""For a walk under a cell. Dividing bytes among 10,000 holders would take a second."""

# The rest of the time goes to the graph's arithmetic.
_WALKING_SHARE = 0.8
_BRIEF_SECONDS = 0.5
_OVERTIME_SECONDS = 0.5


@leaves_no_trace
def take_ledger(
    session: Session,
    seconds: float,
    *,
    libraries: bool = True,
    is_suspect: Callable[[Root], bool] | None = None,
    with_finalizers: bool = False,
) -> HolderLedger:
    """Walks the heap and returns who holds what. Suspects go first, and may take most time."""
    roots = Roots(session)
    finalized = finalizers.registered_ids() if with_finalizers else None
    walk = Walk(roots.boundary, _clock_for(seconds), finalized or ())
    _filled(walk, roots, seconds, libraries, is_suspect)
    return HolderLedger(walk, Graph(walk), finalized, MOST_ACCOUNTS if is_suspect else None)


@leaves_no_trace
def take_marks(session: Session, path: str, seconds: float, *, own_only: bool = False) -> Marks:
    """Sizes the variables, sampling wide containers within `seconds`. A model may take longer."""
    value = resolve(path, shell_caches.namespace(session.shell))
    for allowed in (seconds, _OVERTIME_SECONDS):
        walk = Walk(Roots(session).boundary, _clock_for(allowed))
        walk.add([Root(path, "variable", value)], walk.clock() + allowed * _WALKING_SHARE)
        if not (walk.is_cut_short or walk.was_thinned):
            break
    return mark(walk, own_only=own_only)


@leaves_no_trace
def find_paths(session: Session, marks: Marks, seconds: float, libraries: bool = True) -> Search:
    roots = Roots(session)
    walk = Walk(roots.boundary, _clock_for(seconds), marks.types, keeps_trails=True)
    return paths_to(marks, _filled(walk, roots, seconds, libraries))


def walk_after_error(
    session: Session, error: BaseException, seconds: float, wanted: Collection[Key]
) -> Walk:
    """Walks the heap, including the error's frames. Call it under `leaves_no_trace`."""
    roots = Roots(session, error)
    return _filled(
        Walk(roots.boundary, _clock_for(seconds), wanted), roots, seconds, libraries=False
    )


def _clock_for(seconds: float) -> Callable[[], float]:
    """A brief walk counts its own work only: on a busy machine it would otherwise see nothing."""
    return time.thread_time if seconds <= _BRIEF_SECONDS else time.perf_counter


def _filled(
    walk: Walk,
    roots: Roots,
    seconds: float,
    libraries: bool,
    is_suspect: Callable[[Root], bool] | None = None,
) -> Walk:
    in_notebook = list(roots.in_notebook())
    start = walk.clock()

    def after(share: float) -> float:
        return start + seconds * _WALKING_SHARE * share

    if is_suspect:
        walk.add(filter(is_suspect, in_notebook), after(0.6))
        in_notebook = [root for root in in_notebook if not is_suspect(root)]
    walk.add([*in_notebook, *roots.boundary.own_module_roots()], after(0.8 if libraries else 1))
    if libraries:
        walk.add_libraries(roots.in_libraries(), after(1))
    return walk


def gpu_index(session: Session, place: str) -> int:
    backend, _, ordinal = place.partition(":")
    device = frameworks.device(backend, int(ordinal)) or Device(backend, int(ordinal))
    return index_of(device, session.cards())


class HolderMaker:
    """Turns accounts and paths into the public `Holder`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._resident = session.memory().resident
        self._indices: dict[str, int] = {}

    def of_account(self, account: Account, made_in: int | None = None) -> Holder:
        return Holder(
            name=account.name,
            kind=account.kind,
            ram=self._ram(account.owned),
            gpu=account.owned.gpu,
            frees=self._ram(account.alone) + account.alone.gpu,
            description=account.description,
            items=account.items,
            execution_count=account.execution_count or made_in,
            estimated=account.estimated,
            gpus=self._on_gpus(account.owned),
            shared=account.reach.size - account.owned.size,
            shared_with=account.shares_with,
            not_resident=account.owned.absent,
            family=account.family,
            at_least=account.is_cut_short,
            size_unknown=account.is_unread,
        )

    def of_path(self, path: Path, made_in: int | None = None) -> Holder:
        return Holder(
            name=path.name,
            kind=path.root.kind,
            ram=self._ram(path.holds),
            gpu=path.holds.gpu,
            frees=self._ram(path.alone) + path.alone.gpu,
            description=path.description,
            items=path.items,
            execution_count=path.root.execution_count or made_in,
            estimated=path.estimated,
            gpus=self._on_gpus(path.holds),
            not_resident=path.holds.absent,
            at_least=path.is_cut_short,
            is_view=path.is_view,
            variable=path.root.name if path.root.kind == "variable" else None,
        )

    def _ram(self, tally: Tally) -> int:
        """An unlucky sample must not claim more than there is."""
        return min(tally.ram, self._resident)

    def _on_gpus(self, tally: Tally) -> tuple[OnGpu, ...]:
        for place in tally.devices.keys() - self._indices.keys():
            self._indices[place] = gpu_index(self._session, place)
        return tuple(OnGpu(self._indices[place], size) for place, size in tally.devices.items())
