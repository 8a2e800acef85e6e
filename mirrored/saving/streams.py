"""Open files in place of paths: a binary stream such as `io.BytesIO`, or an `h5py.File`."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def is_open_file(target: Any) -> bool:
    if isinstance(target, str | os.PathLike):
        return False
    if not isinstance(target, io.TextIOBase) and (
        _is_hdf5(target) or any(hasattr(target, m) for m in ("read", "write"))
    ):
        return True
    raise TypeError(
        f"`filepath` must be a path or a file that is open in binary mode, but got a {type(target).__name__}. "
        "Wrap the bytes of a file in `io.BytesIO`."
    )


def _is_hdf5(target: Any) -> bool:
    return type(target).__module__.startswith("h5py.") and hasattr(target, "filename")


def name_of(file: Any, default: str) -> Path:
    """The name that chooses its format: its own if that is the name of a model file."""
    name = str(file.filename if _is_hdf5(file) else getattr(file, "name", ""))
    if name.endswith((".h5", ".hdf5")) or (name.endswith(".keras") and not _is_hdf5(file)):
        return Path(name)
    return Path("model.h5" if _is_hdf5(file) else default)


def seekable(file: Any) -> Any:
    """The file itself if it can be read in place, or else a copy in memory."""
    if _is_hdf5(file):
        file.flush()
        return io.BytesIO(file.id.get_file_image())
    return file if hasattr(file, "readinto") and file.seekable() else io.BytesIO(file.read())


def fill(file: Any, finished: io.BytesIO) -> None:
    """Copy a finished model file into an open one."""
    if _is_hdf5(file):
        _fill_hdf5(file, finished)
        return
    can_seek = hasattr(file, "seekable") and file.seekable()
    if can_seek and file.tell():
        raise ValueError(f"Cannot save at byte {file.tell()} of an open file: a model must start at 0. Call `seek(0)`.")
    if can_seek:
        with suppress(io.UnsupportedOperation):  # a compressed file cannot, and starts empty anyway
            file.truncate()
    rest = finished.getbuffer()
    while rest:  # an unbuffered file may take only a part
        rest = rest[file.write(rest) or len(rest) :]


def _fill_hdf5(file: Any, finished: io.BytesIO) -> None:
    import h5py

    with h5py.File(finished, "r") as source:
        if taken := [name for name in source if name in file]:
            raise ValueError(f"Cannot save into an HDF5 file that has {taken[0]!r} already. Open a new one.")
        for name in source:
            source.copy(name, file)
        file.attrs.update(source.attrs)
    file.flush()
