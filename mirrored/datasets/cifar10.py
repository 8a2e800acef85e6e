"""CIFAR-10: 60,000 colour 32x32 pictures in ten classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

import pickle
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from mirrored.datasets.sources import checked_file
from mirrored.graph.tensor import Array

__all__ = ["load_data"]

_SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_TRAIN = [f"data_batch_{number}" for number in range(1, 6)]
_TEST = ["test_batch"]


def load_data() -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """`(x_train, y_train), (x_test, y_test)` as uint8, with 50,000 and 10,000 samples. Labels have shape (n, 1).

    `cifar-10-python.tar.gz` is read from the folder that `MIRRORED_DATA` names, or is downloaded once.
    """
    import tarfile

    parts = {}
    with tarfile.open(checked_file("cifar-10-python.tar.gz", _SHA256)) as archive:
        for member in archive:
            if (name := PurePosixPath(member.name).name) in _TRAIN + _TEST and (stream := archive.extractfile(member)):
                parts[name] = pickle.load(stream, encoding="bytes")  # only ever the published bytes, by their hash
    return _joined([parts[name] for name in _TRAIN]), _joined([parts[name] for name in _TEST])


def _joined(parts: list[dict[bytes, Any]]) -> tuple[Array, Array]:
    planes = np.concatenate([part[b"data"] for part in parts]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([part[b"labels"] for part in parts])
    return np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels.astype(np.uint8)[:, None]
