"""Walks of this notebook's heap. What they return refers to none of the user's objects."""

from collections.abc import Callable, Collection
from time import perf_counter

from nbmem import frameworks
from nbmem.heap.ledger import Account, Ledger
from nbmem.heap.parts import Root
from nbmem.heap.paths import Marks, Path, mark, paths_to
from nbmem.heap.spelling import resolve
from nbmem.heap.walk import Key, Walk, leaves_no_trace
from nbmem.kernel import shell_caches
from nbmem.kernel.roots import Roots
from nbmem.kernel.session import Session
from nbmem.model.gpus import Device, index_of
from nbmem.model.holders import Holder, OnGpu
from nbmem.model.tally import Tally

COMMAND_SECONDS = 1.6
"""For a command that the user waits for."""

# The rest of the time goes to the graph's arithmetic.
_WALKING_SHARE = 0.8


@leaves_no_trace
def take_ledger(
    session: Session,
    seconds: float,
    *,
    libraries: bool = True,
    is_suspect: Callable[[Root], bool] | None = None,
) -> Ledger:
    """Suspects are measured first, and may take most of the time."""
    return Ledger(_walk(session, seconds, libraries, is_suspect))


@leaves_no_trace
def take_marks(session: Session, path: str, seconds: float, *, own_only: bool = False) -> Marks:
    deadline = perf_counter() + seconds * _WALKING_SHARE
    value = resolve(path, shell_caches.namespace(session.shell))
    walk = Walk(Roots(session).boundary)
    walk.add([Root(path, "variable", value)], deadline)
    return mark(walk, borrowed_weights=not own_only)


@leaves_no_trace
def find_paths(
    session: Session, marks: Marks, seconds: float, libraries: bool = True
) -> list[Path]:
    return paths_to(marks, _walk(session, seconds, libraries, None, marks.types))


def _walk(
    session: Session,
    seconds: float,
    libraries: bool,
    is_suspect: Callable[[Root], bool] | None,
    wanted: Collection[Key] = (),
) -> Walk:
    start = perf_counter()

    def after(share: float) -> float:
        return start + seconds * _WALKING_SHARE * share

    roots = Roots(session)
    walk = Walk(roots.boundary, wanted, keeps_trails=bool(wanted))
    in_notebook = list(roots.in_notebook())
    if is_suspect:
        walk.add(filter(is_suspect, in_notebook), after(0.6))
        in_notebook = [root for root in in_notebook if not is_suspect(root)]
    walk.add([*in_notebook, *roots.boundary.own_module_roots()], after(0.8 if libraries else 1))
    if libraries:
        walk.add_while_there_is_time(roots.in_libraries(), after(1))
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
            account.name,
            account.kind,
            self._ram(account.owned),
            account.owned.gpu,
            self._ram(account.alone) + account.alone.gpu,
            account.description,
            account.items,
            account.execution_count or made_in,
            account.estimated,
            self._on_gpus(account.owned),
            account.reach.size - account.owned.size,
            account.shares_with,
            account.owned.absent,
        )

    def of_path(self, path: Path, made_in: int | None = None) -> Holder:
        return Holder(
            path.name,
            path.kind,
            self._ram(path.holds),
            path.holds.gpu,
            self._ram(path.alone) + path.alone.gpu,
            path.description,
            path.items,
            path.execution_count or made_in,
            path.estimated,
            self._on_gpus(path.holds),
            not_resident=path.holds.absent,
        )

    def _ram(self, tally: Tally) -> int:
        """An unlucky sample must not claim more than there is."""
        return min(tally.ram, self._resident)

    def _on_gpus(self, tally: Tally) -> tuple[OnGpu, ...]:
        for place in tally.devices.keys() - self._indices.keys():
            self._indices[place] = gpu_index(self._session, place)
        return tuple(OnGpu(self._indices[place], size) for place, size in tally.devices.items())
