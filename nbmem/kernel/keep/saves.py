"""`save` and `restore`."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from inspect import ismodule
from pathlib import Path
from typing import Any, BinaryIO

from nbmem.heap.access_paths import unknown_name
from nbmem.kernel import output
from nbmem.kernel.holders import shell_caches
from nbmem.kernel.keep import archive, places
from nbmem.kernel.keep.groups import Group, find_groups, reason_of
from nbmem.kernel.session import Session
from nbmem.model.errors import BadInput
from nbmem.model.kept import Restored, Saved, Skipped
from nbmem.model.sizes import MIB, format_size
from nbmem.system.saving import destination

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MOST_UNFLUSHED = 256 * MIB


def chosen(session: Session, names: Sequence[str], nothing_happened: str) -> dict[str, object]:
    """Returns the variables of these names."""
    known = dict(shell_caches.variables(session.shell))
    for name in names:
        if not isinstance(name, str):
            raise BadInput(f"{nothing_happened}: give each variable's name as text, as in 'df'")
        if name not in known:
            raise BadInput(f"{nothing_happened}: {unknown_name(name, known)}")
    return {name: known[name] for name in names}


def all_variables(session: Session) -> dict[str, object]:
    """Without what a front end or a start-up file has put there."""
    hidden = session.shell.user_ns_hidden if session.shell else {}
    variables = shell_caches.variables(session.shell)
    return {n: v for n, v in variables if not n.startswith("__") and hidden.get(n, hidden) is not v}


def new_writer(session: Session, file: BinaryIO, **extra: object) -> archive.Writer:
    header = {"created": time.time(), "python": _PYTHON, "identity": session.identity.to_dict()}
    room = session.limits.enforced().available
    return archive.Writer(file, header | extra, min(_MOST_UNFLUSHED, room // 8))


def save(session: Session, names: Sequence[str], to: str | os.PathLike[str] | None) -> Saved:
    values = chosen(session, names, "nothing was saved") if names else all_variables(session)
    path = places.new_path("save") if to is None else destination(os.fspath(to))
    _check_target(path)
    namespace = shell_caches.namespace(session.shell)
    with output.progress(session) as tell:
        groups, skipped = find_groups(
            values.items(), namespace, lambda: tell("looking at the variables")
        )
        total = sum(group.size for group in groups)
        places.remove_abandoned_drafts(path.parent)
        places.check_disk(path.parent, total)
        draft = path.with_name(f".nbmem-{secrets.token_hex(4)}.tmp")
        try:
            with places.create(draft) as file:
                writer = new_writer(session, file, skipped=[item.to_dict() for item in skipped])
                writer.on_progress = lambda n: tell(
                    f"saved {format_size(n)} of {format_size(total)}"
                )
                saved = write_groups(writer, groups, values, namespace, skipped)
                if not saved:
                    problem = f": {skipped[0].name}: {skipped[0].reason}" if skipped else ""
                    raise BadInput(f"there is nothing that can be saved{problem}")
                size = writer.finish()
            draft.replace(path)
        except OSError as error:
            raise BadInput(
                f"cannot write {path}: {error.strerror}; any earlier save is whole"
            ) from None
        finally:
            draft.unlink(missing_ok=True)
    places.prune()
    return Saved(str(path), tuple(name for name in values if name in saved), size, tuple(skipped))


def write_groups(
    writer: archive.Writer,
    groups: Iterable[Group],
    values: dict[str, object],
    namespace: dict[str, Any],
    skipped: list[Skipped],
    after_each: Callable[[set[str]], None] = lambda saved: None,
) -> set[str]:
    saved: set[str] = set()
    for group in groups:
        try:
            writer.add({name: values[name] for name in group.names}, namespace)
        except OSError:
            raise
        except Exception as error:  # noqa: BLE001 (any class may define how it is pickled)
            skipped += [Skipped(name, reason_of(error)) for name in group.names]
        else:
            saved.update(group.names)
            after_each(saved)
    return saved


def _check_target(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if file.read(len(archive.MAGIC)) not in (archive.MAGIC, b""):
            raise BadInput(f"{path} exists and is not a save; nothing was overwritten")


def restore(session: Session, name: str | os.PathLike[str] | None, overwrite: bool) -> Restored:
    path = places.latest(session.identity) if name is None else Path(name).expanduser()
    if path is None:
        raise BadInput("this notebook has no save; give the path of one")
    namespace, existing = shell_caches.namespace(session.shell), all_variables(session)
    restored: list[str] = []
    with places.open_trusted(path) as file, output.progress(session) as tell:
        header = archive.read_header(file, path)
        groups, is_whole = archive.read_groups(file)
        if not (is_whole or header.get("is_rescue")):
            raise BadInput(f"{path} is cut short or damaged; nothing was restored")
        skipped = [
            Skipped(item["name"], f"not saved: {item['reason']}")
            for item in header.get("skipped", ())
        ]
        room = session.limits.read(session.memory().committed).available
        mapping = archive.map_file(file) if path.stat().st_size > room // 3 else None
        for group in groups:
            tell(f"restoring `{group.names[0]}`")
            taken = [] if overwrite else [name for name in group.names if name in existing]
            try:
                if group.has_code and header.get("python") != _PYTHON:
                    raise ValueError(f"it has code that only Python {header.get('python')} can run")
                # A module that has been imported again is no conflict, and costs nothing to load.
                is_needed = any(n not in taken or ismodule(existing[n]) for n in group.names)
                values = archive.load(file, group, namespace, mapping) if is_needed else {}
            except Exception as error:  # noqa: BLE001 (loading runs the code of any class)
                skipped += [Skipped(name, reason_of(error)) for name in group.names]
                continue
            reason = "the name exists; `--overwrite` replaces it"
            skipped += [
                Skipped(n, reason) for n in taken if values.get(n, values) is not existing[n]
            ]
            namespace.update({name: value for name, value in values.items() if name not in taken})
            restored += [name for name in values if name not in taken]
    incomplete = tuple(name for name in header.get("incomplete", ()) if name in restored)
    return Restored(
        str(path),
        tuple(restored),
        header["created"],
        tuple(skipped),
        incomplete,
        mapping is not None,
    )
