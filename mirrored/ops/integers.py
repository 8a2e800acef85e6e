"""Dtypes in which arithmetic on integers neither wraps nor rounds."""

from mirrored.graph.elementwise import cast
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor

_NARROW = ("uint8", "int8", "uint16", "int16")
LONG_INTEGERS = ("uint32", "int32", "int64")  # those that float32 would round


def widen_integers(x: Tensor) -> Tensor:
    """Integers of under 32 bits as int32, for sums and products of them. Other tensors stay as they are."""
    return cast(x, "int32") if x.dtype in _NARROW else x


def widen_exactly(x: Tensor) -> Tensor:
    """`x` as a float of at least 32 bits, and of 64 for integers that need them."""
    return cast(x, "float64") if x.dtype in LONG_INTEGERS else widen(x)
