"""Writing and reading a model file in the format that its name asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from mirrored.saving.atomic import replacing
from mirrored.saving.contents import Contents

# What a damaged file can cause, in h5py, in json or in the constructors that its configs reach.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, RuntimeError)


def _format_of(path: Path) -> ModuleType:
    """A module with `write(path, contents)` and the context manager `read(path)`."""
    if path.name.endswith((".keras", ".weights.h5")):
        raise ValueError(f"{path}: `.keras` and `.weights.h5` are not supported. Use a name like 'model.h5'.")
    if path.suffix not in (".h5", ".hdf5"):
        raise ValueError(f"{path}: the name of a model file must end in `.h5` or `.hdf5`.")
    from mirrored.saving import legacy  # h5py is slow to import

    return legacy


def write(path: Path, contents: Contents) -> None:
    file_format = _format_of(path)
    with replacing(path) as temporary:
        file_format.write(temporary, contents)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    """Whatever goes wrong, in the block too, becomes a ValueError that names the file."""
    file_format = _format_of(path)
    path.open("rb").close()  # a missing or forbidden file gets Python's own error
    try:
        with file_format.read(path) as contents:
            yield contents
    except _DAMAGE as error:
        cause = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        raise ValueError(f"Cannot load {path}: {cause}") from error
