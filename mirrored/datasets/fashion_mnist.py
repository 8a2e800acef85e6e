"""Fashion-MNIST: 70,000 grey 28x28 pictures of clothing, in ten classes.

The data are by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist.
"""

import contextlib
import gzip
import hashlib
import math
import os
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mirrored import cache
from mirrored.datasets import sources
from mirrored.graph.tensor import Array, Shape
from mirrored.saving.downloads import download

__all__ = ["load_data"]


class _File(NamedTuple):
    name: str
    shape: Shape
    sha256: str  # of the decompressed bytes, since Debian recompresses the files


_FILES = (
    _File(
        "train-images-idx3-ubyte.gz",
        (60_000, 28, 28),
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    _File(
        "train-labels-idx1-ubyte.gz",
        (60_000,),
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    _File(
        "t10k-images-idx3-ubyte.gz",
        (10_000, 28, 28),
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    _File(
        "t10k-labels-idx1-ubyte.gz",
        (10_000,),
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)
_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load_data(path: str | os.PathLike[str] | None = None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load Fashion-MNIST as `(x_train, y_train), (x_test, y_test)`, with 60,000 and 10,000 samples.

    Images have shape `(n, 28, 28)` and labels `(n,)`, both in uint8.

    The four `.gz` files are read from the folder that `path` or else `MIRRORED_DATA` names (or from its subfolder
    `fashion-mnist`). With neither, they come from Debian's package `dataset-fashion-mnist`, or are downloaded once.
    """
    folder = _local_folder(path or os.environ.get("MIRRORED_DATA"))
    x_train, y_train, x_test, y_test = (
        _cached(file) if folder is None else _read(folder / file.name, file) for file in _FILES
    )
    return (x_train, y_train), (x_test, y_test)


def _local_folder(named: str | os.PathLike[str] | None) -> Path | None:
    first = Path(named).expanduser() if named else _DEBIAN_FOLDER
    for folder in (first, first / "fashion-mnist"):
        if all((folder / file.name).is_file() for file in _FILES):
            return folder
    if named:
        missing = ", ".join(file.name for file in _FILES if not (first / file.name).is_file())
        raise FileNotFoundError(f"The folder {first} lacks these files of Fashion-MNIST: {missing}.")
    return None


def _read(path: Path, file: _File) -> Array:
    header = 4 + 4 * len(file.shape)  # a magic number, then each size
    try:
        with gzip.open(path) as stream:
            content = stream.read(header + math.prod(file.shape) + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise ValueError(f"{path} is not Fashion-MNIST's {file.name}: its SHA-256 differs.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(file.shape).copy()


def _cached(file: _File) -> Array:
    path = cache.place_for(cache.folder("datasets") / f"fashion-mnist-{file.name}")
    with contextlib.suppress(FileNotFoundError, ValueError):
        return _read(path, file)
    try:
        download(sources.URL + file.name, path, lambda partial: _read(partial, file))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{error} Install Debian's dataset-fashion-mnist, or put the four .gz files in a folder and name it in "
            "`path` or MIRRORED_DATA."
        ) from error
    return _read(path, file)
