"""Matrix products, convolutions and pools. Images are NHWC, and filters (out, height, width, in)."""

import math
from typing import Any

from mirrored.graph import dtypes
from mirrored.graph.elementwise import broadcast, cast, joint_shape, promote
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import emit, emit_many
from mirrored.graph.window import Window


def product(a: Tensor, b: Tensor, flip: tuple[bool, bool] = (False, False), dtype: str | None = None) -> Tensor:
    """The primitive: two matrices, or two equal stacks of them, each transposed first if `flip` says so.

    Halves accumulate in float32, and `dtype="float32"` keeps the result unrounded.
    """
    shape = (*a.shape[:-2], a.shape[-1 if flip[0] else -2], b.shape[-2 if flip[1] else -1])
    return emit("matmul", [a, b], (shape, dtype or a.dtype), flip=flip)


def matmul(left: Any, right: Any) -> Tensor:
    """As `numpy.matmul`."""
    a, b = promote(left, right, at_least="int32")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul needs matching inner sizes, but got shapes {a.shape} and {b.shape}.")
    if not dtypes.is_float(a.dtype):  # the GPU's libraries multiply only floats
        return cast(matmul(cast(a, "float64"), cast(b, "float64")), a.dtype)
    if b.ndim <= 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), len(b)))
        return reshape(product(rows, reshape(b, (len(b), math.prod(b.shape[1:])))), a.shape[:-1] + b.shape[1:])
    matrix = reshape(a, (1, len(a))) if a.ndim == 1 else a
    stack = joint_shape("matmul", [Tensor(matrix.shape[:-2], a.dtype), Tensor(b.shape[:-2], b.dtype)])
    result = product(broadcast(matrix, stack + matrix.shape[-2:]), broadcast(b, stack + b.shape[-2:]))
    return reshape(result, stack + a.shape[-2:-1] + b.shape[-1:])


def conv(x: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    shape = (len(x), *window.result, len(filters))
    return emit("conv", [x, filters], (shape, x.dtype), window=window, groups=groups)


def conv_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    """The transposed convolution."""
    shape = (len(dy), *window.image, filters.shape[3] * groups)
    return emit("conv_input_grad", [dy, filters], (shape, dy.dtype), window=window, groups=groups)


def conv_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int = 1) -> Tensor:
    shape = (dy.shape[3], *window.size, x.shape[3] // groups)
    return emit("conv_filter_grad", [x, dy], (shape, x.dtype), window=window, groups=groups)


def max_pool(x: Tensor, window: Window) -> Tensor:
    """Padding never wins. The node's second result says which cell of the window did, the first in a tie."""
    shape = (len(x), *window.result, x.shape[3])
    winner = "uint8" if math.prod(window.size) <= 256 else "int32"
    return emit_many("max_pool", [x], [(shape, x.dtype), (shape, winner)], window=window)[0]


def pool(op: str, x: Tensor, *winner: Tensor, window: Window) -> Tensor:
    """The linear pools: "sum_pool", and "pool_pick", which takes the `winner`s of a `max_pool`."""
    return emit(op, [x, *winner], ((len(x), *window.result, x.shape[3]), x.dtype), window=window)


def unpool(op: str, dy: Tensor, *winner: Tensor, window: Window) -> Tensor:
    """Their transposes: "sum_unpool" and "max_unpool"."""
    return emit(op, [dy, *winner], ((len(dy), *window.image, dy.shape[3]), dy.dtype), window=window)
