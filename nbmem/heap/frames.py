"""The frames that an error keeps alive: finding them, reading their locals, and emptying them."""

import builtins
import contextlib
import dis
import gc
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, TracebackType
from typing import TypeVar

from nbmem.heap.safe_inspect import built_in, is_a

T = TypeVar("T")

_GROUP = getattr(builtins, "BaseExceptionGroup", ())
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_YIELDS = {dis.opmap[name] for name in ("YIELD_VALUE", "YIELD_FROM") if name in dis.opmap}


def error_chain(error: BaseException) -> list[BaseException]:
    """An error, then its causes, contexts and, for a group, members."""
    chain, seen = [error], {id(error)}
    for link in chain:
        members = built_in(link, "exceptions") if is_a(link, _GROUP) else ()
        for other in (built_in(link, "__cause__"), built_in(link, "__context__"), *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                chain.append(other)
    return chain


def entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def entries_of(error: BaseException) -> list[TracebackType]:
    """Returns the traceback entries of the whole chain, outermost first."""
    tracebacks = (built_in(link, "__traceback__") for link in error_chain(error))
    return [entry for traceback in tracebacks for entry in entries(traceback)]


def frames_kept_by(kept: list[TracebackType]) -> list[FrameType]:
    """The frames of these entries, and their callers, which a frame also keeps."""
    frames = {id(entry.tb_frame): entry.tb_frame for entry in kept}
    for entry in kept:
        caller = entry.tb_frame.f_back
        while caller is not None and id(caller) not in frames:
            frames[id(caller)] = caller
            caller = caller.f_back
    return list(frames.values())


def locals_of(frame: FrameType) -> dict[str, object]:
    """A function's locals; nothing for a module or a cell, whose names are globals."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    found = {name: snapshot[name] for name in names if name in snapshot}
    # Before Python 3.13 the frame keeps this snapshot, and with it values that it later drops.
    # A debugger or a caller of `locals()` is using it, and must find it as it was.
    if sys.version_info < (3, 13) and frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        for name in found:
            del snapshot[name]
    return found


def function_of(frame: FrameType) -> FunctionType | None:
    """Returns the frame's function, whose closure and defaults it keeps alive from Python 3.11."""
    functions = (item for item in gc.get_referents(frame) if type(item) is FunctionType)
    return next((item for item in functions if item.__code__ is frame.f_code), None)


def clear(frames: list[FrameType]) -> None:
    """Drop the locals of the frames that have ended. Their tracebacks still print."""
    cleared = [frame for frame in frames if not _may_resume(frame) and _clear_locals(frame)]
    # A closure's cell may be all that keeps the function of another of these frames.
    while _empty_orphaned_closures(cleared):
        pass


def _clear_locals(frame: FrameType) -> bool:
    # Before Python 3.13, `locals()` gives the frame's own snapshot, which would be emptied too.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(frame.f_locals) > 2:
        return False
    try:
        frame.clear()
    except RuntimeError:  # it is still running
        return False
    frame.f_locals  # noqa: B018 (refreshes the snapshot, which would keep them)
    return True


def _empty_orphaned_closures(cleared: list[FrameType]) -> bool:
    """Empties the closures that only these frames reach. Returns whether any had a value."""
    functions = _held_only_as_listed(filter(None, map(function_of, cleared)))
    has_emptied = False
    for cell in _held_only_as_listed(c for f in functions for c in f.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            cell.cell_contents  # noqa: B018
            del cell.cell_contents
            has_emptied = True
    return has_emptied


def _held_only_as_listed(references: Iterable[T]) -> list[T]:
    """The objects that have no more references than they have entries here."""
    listed = [*references, object()]  # the last shows how many references this function has itself
    entries = Counter(map(id, listed))
    distinct = list(dict(zip(map(id, listed), listed, strict=True)).values())
    del listed
    *counts, own = map(sys.getrefcount, distinct)
    return [
        item  # type: ignore[misc]
        for item, count in zip(distinct, counts, strict=False)
        if count - own <= entries[id(item)]
    ]


def _may_resume(frame: FrameType) -> bool:
    """Whether the frame is a suspended generator's, which clearing would close."""
    code, position = frame.f_code, frame.f_lasti
    if sys.version_info >= (3, 13) or not code.co_flags & _RESUMABLE:
        return False
    return not _YIELDS.isdisjoint(code.co_code[max(0, position) : position + 3 : 2])
