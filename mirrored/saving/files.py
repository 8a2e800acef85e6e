"""Writing a model file in the format that its name asks for, and reading one in whichever it has.

h5py is slow to import, so the formats are imported when they are first used.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mirrored.saving.atomic import replacing
from mirrored.saving.contents import Contents
from mirrored.saving.window import Window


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
def opening(path: Path) -> Iterator[tuple[Any, int]]:
    """An unbuffered file and its size. Whatever goes wrong, in the block too, is a ValueError that names it."""
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot load {path}: it is not a plain file. Folders, such as a SavedModel, are not read.")
    with path.open("rb", buffering=0) as file:  # a missing or forbidden file gets Python's own error
        try:
            yield file, os.fstat(file.fileno()).st_size
        except Warning:
            raise
        except Exception as error:  # damage can surface in h5py, in zipfile or in any constructor
            cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
            raise ValueError(f"Cannot load {path}: {cause}") from error


def write(path: Path, contents: Contents) -> None:
    from mirrored.saving import archive, keyed, legacy
    from mirrored.saving.writer import writing

    with creating(path) as file:
        if path.suffix == ".keras":
            archive.write(file, contents)
        else:
            with writing(Window(file)) as writer:
                (keyed if contents.keyed else legacy).write(writer, contents)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    """The arrays can be fetched until the block ends."""
    from mirrored.saving import archive, extras, hdf5, keyed, legacy

    with opening(path) as (file, size):
        if file.read(2) == b"PK":
            with archive.read(file, size) as contents:
                yield contents
        else:
            with hdf5.open_root(Window(file, 0, size)) as root:
                extras.version(root)
                yield (legacy if legacy.recognizes(root) else keyed).read(root)
