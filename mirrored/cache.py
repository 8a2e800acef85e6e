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
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if home.startswith("~"):  # a user with no home, for whom no folder called "~" should appear
        home = os.devnull
    return Path(os.environ.get("MIRRORED_CACHE") or Path(home, "mirrored"), name)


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


def _path(kind: str, key: str) -> Path:
    return folder(kind) / _digest(key.encode()).hex()


def load(kind: str, key: str) -> bytes | None:
    """What was stored under `key`, unless it is missing or damaged."""
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _digest(stored[32:]) else None


def store(kind: str, key: str, data: bytes) -> bytes:
    """Cache `data` and return what the cache then holds, so that racing processes all use the first writer's data."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):  # a read-only home or a full disk only costs the cache
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and load(kind, key) is None:
            path.unlink()
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
            file.write(_digest(data) + data)
            file.flush()
            os.link(file.name, path)
        return data
    return load(kind, key) or data


def remove(kind: str, key: str) -> None:
    with contextlib.suppress(OSError):
        _path(kind, key).unlink()
