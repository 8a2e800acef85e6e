"""CIFAR-10: 60,000 colour 32x32 pictures in ten classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

from mirrored.datasets import cifar
from mirrored.graph.tensor import Array

__all__ = ["load_data"]

_SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_MEMBERS = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def load_data() -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load CIFAR-10 as `(x_train, y_train), (x_test, y_test)`, with 50,000 and 10,000 samples.

    Images have shape `(n, 32, 32, 3)` and labels `(n, 1)`, both in uint8. `cifar-10-python.tar.gz` is read from the
    folder that `MIRRORED_DATA` names, or is downloaded once.
    """
    *train, test = cifar.read("cifar-10-python.tar.gz", _SHA256, _MEMBERS)
    return cifar.samples(train, "labels", "uint8"), cifar.samples([test], "labels", "uint8")
