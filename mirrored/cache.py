"""The on-disk cache: files that save time between runs, and are safe to delete."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path


def folder(name: str) -> Path:
    """A folder in the cache. It may not exist yet."""
    return Path(_home(), name)


def _home() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if caches.startswith("~"):  # a user with no home, for whom no folder called "~" should appear
        caches = os.devnull
    return os.environ.get("MIRRORED_CACHE") or os.path.join(caches, "mirrored")


def place_for(path: Path) -> Path:
    """The path for a download: `path` if it exists or is writable, and otherwise one in a temporary folder."""
    if os.path.exists(path):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError:
        return _temporary_folder(path.parent, os.getpid()) / path.name
    return path


@functools.cache
def _temporary_folder(instead_of: Path, process: int) -> Path:
    warnings.warn(
        f"Cannot write to {instead_of}, so downloads last only as long as this process. To keep them, name another "
        "folder in MIRRORED_CACHE.",
        stacklevel=1,
    )
    made = Path(tempfile.mkdtemp(prefix="mirrored-"))
    atexit.register(_remove, made, process)
    return made


def _remove(temporary: Path, maker: int) -> None:
    if os.getpid() == maker:  # and not a forked child
        shutil.rmtree(temporary, ignore_errors=True)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _path(kind: str, key: str) -> str:
    """Where an entry is kept. A step has many entries, so this module spares them the cost of `pathlib`."""
    return os.path.join(_home(), kind, _digest(key.encode()).hex())


def load(kind: str, key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    try:
        with open(_path(kind, key), "rb", buffering=0) as file:
            stored = file.readall()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _digest(stored[32:]) else None


def store(kind: str, key: str, data: bytes) -> bytes:
    """Cache `data` and return what the cache then holds, so that racing processes all use the first writer's data."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):  # a read-only home or a full disk only costs the cache
        try:
            _create(path, _digest(data) + data)
        except (FileNotFoundError, FileExistsError):  # the folder is new, or the entry is there and may be damaged
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.exists(path) and load(kind, key) is None:
                os.unlink(path)
            _create(path, _digest(data) + data)
        return data
    return load(kind, key) or data


def _create(path: str, contents: bytes) -> None:
    """Make a file that is whole from the moment it exists. Raises FileExistsError if there is one."""
    descriptor, temporary = tempfile.mkstemp(prefix=".", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.link(temporary, path)
    finally:
        os.unlink(temporary)


def remove(kind: str, key: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path(kind, key))
