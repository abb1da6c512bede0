"""Where saves and parked data go: on a real disk, for the owner alone, and not for ever."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nbmem.journal import store
from nbmem.kernel.keep import archive
from nbmem.model.errors import BadInput
from nbmem.model.life import Identity
from nbmem.model.sizes import GIB, MIB, format_size

SUFFIX = ".nbmem"

_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")
_DISK_MARGIN = 64 * MIB
_KEPT_FOR_A_NOTEBOOK = 3
_MAX_FOLDER_SIZE = 20 * GIB
_ABANDONED_SECONDS = 3600


def is_in_ram(folder: Path) -> bool:
    import psutil

    real = Path(os.path.realpath(folder))
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Of two mounts on one folder, the later one hides the earlier.
    return bool(mounts) and max(mounts[::-1], key=lambda m: len(m.mountpoint)).fstype in _IN_RAM


def own_folder() -> Path:
    for folder in _folders():
        with contextlib.suppress(OSError):
            if not is_in_ram(folder):
                folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(0o700, exist_ok=True)
                if _is_private(folder.lstat()):
                    return folder
    raise BadInput(
        f"{store.folder()} is in RAM or cannot be written to; set NBMEM_DIR to a folder on a disk"
    )


def new_path(kind: str) -> Path:
    return own_folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{secrets.token_hex(2)}{SUFFIX}"


def disk_room(folder: Path) -> int:
    return max(0, shutil.disk_usage(folder).free - _DISK_MARGIN)


def check_disk(folder: Path, size: int) -> None:
    if is_in_ram(folder):
        raise BadInput(f"{folder} is a tmpfs, which is kept in RAM; choose a folder on a disk")
    if size > (room := disk_room(folder)):
        raise BadInput(
            f"it takes {format_size(size)}, and {folder} has room for {format_size(room)} on disk"
        )


def create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def open_trusted(path: Path) -> BinaryIO:
    """Loading a pickle runs code, so nobody else may have been able to write it."""
    if path.exists() and not path.is_file():
        raise BadInput(f"cannot read {path}: it is not an ordinary file")
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not _is_private(os.fstat(file.fileno())):
        file.close()
        raise BadInput(
            f"another user owns {path} or can write to it, and loading it runs code. If you trust "
            "it, make a copy of your own with `chmod 600`"
        )
    return file


def latest(own: Identity) -> Path | None:
    return next((path for path, other in _saves() if _is_same_notebook(own, other)), None)


def prune() -> None:
    """Removes the saves in nbmem's own folder that are beyond the bounds, but never the newest."""
    size, newer = 0, list[Identity]()
    for path, identity in _saves():
        with contextlib.suppress(OSError):
            stat = path.stat()
            is_surplus = (
                sum(_is_same_notebook(identity, other) for other in newer) >= _KEPT_FOR_A_NOTEBOOK
            )
            is_old = time.time() - stat.st_mtime > store.MAX_AGE_SECONDS
            if newer and (is_surplus or is_old or size + stat.st_size > _MAX_FOLDER_SIZE):
                path.unlink()
            else:
                size += stat.st_size
                newer.append(identity)


def remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(".nbmem-*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def _folders() -> list[Path]:
    spare = [Path(f"/var/tmp/nbmem-{os.geteuid()}")] if hasattr(os, "geteuid") else []
    return [store.folder() / "saved", *spare]


def _saves() -> Iterator[tuple[Path, Identity]]:
    """Newest first."""
    times = {}
    for path in (path for folder in _folders() for path in folder.glob(f"*{SUFFIX}")):
        with contextlib.suppress(OSError):
            times[path] = path.stat().st_mtime
    for path in sorted(times, key=times.__getitem__, reverse=True):
        with contextlib.suppress(BadInput, KeyError, TypeError):
            with open_trusted(path) as file:
                identity = Identity.from_dict(archive.read_header(file, path)["identity"])
            yield path, identity


def _is_same_notebook(one: Identity, other: Identity) -> bool:
    is_restart = one.kernel_id is not None and one.kernel_id == other.kernel_id
    return is_restart or (one.notebook, one.folder) == (other.notebook, other.folder)


def _is_private(stat: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or (stat.st_uid == os.geteuid() and not stat.st_mode & 0o022)
