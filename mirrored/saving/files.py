"""Writing a model file in the format that its name asks for, and reading one in whichever it has.

h5py is slow to import, so the formats are imported when they are first used.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mirrored.saving import streams
from mirrored.saving.atomic import replacing
from mirrored.saving.contents import Contents
from mirrored.saving.file_slice import FileSlice


def is_keyed(path: Path) -> bool:
    """Whether a file of this name finds weights by their paths, and not by position."""
    if path.suffix not in (".keras", ".h5", ".hdf5"):
        raise ValueError(f"Cannot save {path}: the name must end in `.keras`, `.h5`, `.hdf5` or `.weights.h5`.")
    return path.name.endswith((".keras", ".weights.h5"))


@contextmanager
def creating(path: Path) -> Iterator[Any]:
    """An unbuffered file that replaces `path` if the block ends well."""
    try:
        with replacing(path) as temporary, temporary.open("r+b", buffering=0) as file:
            yield file
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # and not the temporary name


@contextmanager
def opening(source: Any) -> Iterator[tuple[Any, int]]:
    """Open a path, or take an open file, and yield it with its size.

    Any error, inside the block too, becomes a ValueError that names the file.
    """
    is_path = isinstance(source, Path)
    if is_path and source.exists() and not source.is_file():
        raise ValueError(f"Cannot load {source}: it is not a plain file. Folders, such as a SavedModel, are not read.")
    name = source if is_path else getattr(source, "name", None) or f"the {type(source).__name__}"
    # A missing or forbidden file gets Python's own error.
    with source.open("rb", buffering=0) if is_path else nullcontext(streams.seekable(source)) as file:
        try:
            file.seek(0, os.SEEK_END)
            yield file, file.tell()
        except Warning:
            raise
        except Exception as error:  # damage can surface in h5py, in zipfile or in any constructor
            cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
            raise ValueError(f"Cannot load {name}: {cause}") from error


def write(path: Path, contents: Contents, stream: Any = None) -> None:
    """Write to `path`, or to `stream` in the format that `path` names. A stream is written only once all is ready."""
    from mirrored.saving import archive, keyed, legacy
    from mirrored.saving.writer import writing

    with creating(path) if stream is None else nullcontext(io.BytesIO()) as file:
        if path.suffix == ".keras":
            archive.write(file, contents)
        else:
            with writing(FileSlice(file)) as writer:
                (keyed if contents.keyed else legacy).write(writer, contents)
        if stream is not None:
            streams.fill(stream, file)


@contextmanager
def read(source: Any) -> Iterator[Contents]:
    """Read a path or an open file. Its arrays are loaded lazily, and only until the block ends."""
    from mirrored.saving import archive, extras, hdf5, keyed, legacy

    with opening(source) as (file, size):
        window = FileSlice(file, 0, size)
        start = window.read(24)
        if start.startswith(b"PK"):
            with archive.read(file, size) as contents:
                yield contents
        elif hdf5.has_signature(window):
            with hdf5.open_root(window) as root:
                extras.version(root)
                yield (legacy if legacy.recognizes(root) else keyed).read(root)
        else:  # often an error page or a Git LFS pointer in place of a download
            raise ValueError(
                f"it is neither a zip archive nor HDF5: it starts with {start!r}." if size else "it is empty."
            )
