"""Ops on the bits of integers, in two's complement."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import cast, promote, where
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import concatenate
from mirrored.graph.tensor import Tensor, constant
from mirrored.ops.arithmetic import clip
from mirrored.ops.dispatch import operation


def _integers(*operands: Any, at_least: str = "bool") -> list[Tensor]:
    tensors = promote(*operands, at_least=at_least)
    if dtypes.is_float(tensors[0].dtype):
        raise TypeError(f"Bitwise ops need integers, but got {tensors[0].dtype}.")
    return tensors


def _bit_by_bit(x: Any, y: Any, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Unpack both operands into booleans, `join` them and pack the result, since no primitive works on bits."""
    a, b = _integers(x, y)
    if a.dtype == "bool":
        return join(a, b)
    is_signed, wide = not a.dtype.startswith("u"), dtypes.accumulator(a.dtype)
    powers = [2**bit for bit in range(8 * dtypes.ITEMSIZE[a.dtype] - is_signed)]

    def bits(value: Tensor) -> Tensor:
        column = cast(value, wide)[..., None]
        return concatenate([column // constant(powers, wide) % 2 == 1, column < 0], -1)

    worth = constant([*powers, np.iinfo(a.dtype).min], wide)  # the last is the sign bit's value
    return cast(reduce("sum", where(join(bits(a), bits(b)), worth, 0), -1), a.dtype)


@operation
def bitwise_and(x: Any, y: Any) -> Tensor:
    """The bitwise AND of two integer or boolean tensors."""
    return _bit_by_bit(x, y, lambda a, b: a & b)


@operation
def bitwise_or(x: Any, y: Any) -> Tensor:
    """The bitwise OR of two integer or boolean tensors."""
    return _bit_by_bit(x, y, lambda a, b: a | b)


@operation
def bitwise_xor(x: Any, y: Any) -> Tensor:
    """The bitwise exclusive OR of two integer or boolean tensors."""
    return _bit_by_bit(x, y, lambda a, b: a != b)


@operation
def bitwise_invert(x: Any) -> Tensor:
    """The bitwise NOT of an integer or boolean tensor."""
    (x,) = _integers(x)
    return ~x if x.dtype == "bool" else (np.iinfo(x.dtype).max if x.dtype.startswith("u") else -1) - x


def _power_of_two(exponent: Tensor) -> Tensor:
    return 2 ** clip(cast(exponent, "int64"), 0, 62)


@operation
def left_shift(x: Any, y: Any) -> Tensor:
    """`x << y`, for integers. Bits that overflow the dtype are lost."""
    x, y = _integers(x, y, at_least="int32")
    return cast(cast(x, "int64") * _power_of_two(y) * where(y < 63, 1, where(y == 63, 2, 0)), x.dtype)


@operation
def right_shift(x: Any, y: Any) -> Tensor:
    """`x >> y`, for integers: `x / 2 ** y`, rounded down."""
    x, y = _integers(x, y, at_least="int32")
    return cast(cast(x, "int64") // _power_of_two(y) // where(y < 63, 1, 2), x.dtype)


bitwise_not, bitwise_left_shift, bitwise_right_shift = bitwise_invert, left_shift, right_shift
