"""CIFAR-100: 60,000 colour 32x32 pictures in 100 classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

from mirrored.datasets import cifar
from mirrored.graph.tensor import Array
from mirrored.ops.checks import one_of

__all__ = ["load_data"]

_SHA256 = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"


def load_data(label_mode: str = "fine") -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load CIFAR-100 as `(x_train, y_train), (x_test, y_test)`, with 50,000 and 10,000 samples.

    Images are uint8 of shape `(n, 32, 32, 3)`, and labels int64 of shape `(n, 1)`. `label_mode` is "fine" for the 100
    classes, or "coarse" for their 20 groups. `cifar-100-python.tar.gz` is read from the folder that `MIRRORED_DATA`
    names, or is downloaded once.
    """
    key = f"{one_of('label_mode', label_mode, ('fine', 'coarse'))}_labels"
    train, test = cifar.read("cifar-100-python.tar.gz", _SHA256, ["train", "test"])
    return cifar.samples([train], key, "int64"), cifar.samples([test], key, "int64")
