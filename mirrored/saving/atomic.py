"""Replacing a file so that a crash leaves either the old one or the new one."""

import os
import platform
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".mirrored-tmp"
_PATIENCE = 600  # seconds without a write, after which a save whose lock we cannot test counts as dead


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file is synced and renamed to `path`."""
    path = path.resolve()  # write through a link, not over it
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"Cannot save {path}: it exists, and is not a plain file.")
    sweep(path.parent)
    temporary, file = _claim(path)
    try:
        with suppress(OSError):  # if the old file is private, the new one must be so from the start
            temporary.chmod(path.stat().st_mode | 0o600)
        yield temporary
        os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, temporary)
        if sys.platform == "win32":  # it cannot rename an open file
            file.close()
        temporary.replace(path)
    finally:
        file.close()
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        _sync_folder(path.parent)


def _claim(path: Path) -> tuple[Path, BinaryIO]:
    """A new temporary file, locked for as long as this process holds it open."""
    while True:
        temporary = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}{_local_suffix()}")
        file = temporary.open("xb")
        if _lock(file) is not False and temporary.exists():
            return temporary, file
        file.close()  # another save's sweep came between making and locking


def sweep(folder: Path) -> None:
    """Remove the temporary files of killed saves. Locks may not work across machines, so others' must also be old."""
    for leftover in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError):
            if leftover.is_symlink() or not leftover.is_file():
                continue
            with leftover.open("r+b") as file:
                free, stale = _lock(file), time.time() - leftover.stat().st_mtime > _PATIENCE
                if (free and leftover.name.endswith(_local_suffix())) or (free is not False and stale):
                    if sys.platform == "win32":
                        file.close()
                    leftover.unlink()


def _local_suffix() -> str:
    return f".{zlib.crc32(platform.node().encode()):08x}{_SUFFIX}"


def _lock(file: BinaryIO) -> bool | None:
    """Whether the lock was free, or None where there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
