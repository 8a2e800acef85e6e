"""MNIST: 70,000 grey 28x28 pictures of handwritten digits, by Yann LeCun and Corinna Cortes, from NIST's data."""

import os

import numpy as np

from mirrored.datasets.sources import checked_file
from mirrored.graph.tensor import Array

__all__ = ["load_data"]

_SHA256 = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"


def load_data(path: str | os.PathLike[str] = "mnist.npz") -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load MNIST as `(x_train, y_train), (x_test, y_test)`, with 60,000 and 10,000 samples.

    Images have shape `(n, 28, 28)` and labels `(n,)`, both in uint8. `path` is the file's name in the folder that
    `MIRRORED_DATA` names, or else in the cache, to which it is downloaded once.
    """
    with np.load(checked_file("mnist.npz", _SHA256, path)) as file:
        return (file["x_train"], file["y_train"]), (file["x_test"], file["y_test"])
