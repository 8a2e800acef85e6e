"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import broadcast, cast, joint_shape, promote
from mirrored.graph.primitive import Kind, Labels, Primitive, Spec
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit


def stacked_matmul(a: Tensor, b: Tensor, flip: tuple[bool, bool] = (False, False), dtype: str | None = None) -> Tensor:
    """The primitive: two matrices, or two equal stacks of them, each transposed first if `flip` says so.

    16-bit floats accumulate in float32, and `dtype="float32"` keeps the result unrounded.
    """
    return emit(MATMUL, [a, b], flip=flip, dtype=dtype or a.dtype)


def matmul(left: Any, right: Any) -> Tensor:
    """As `numpy.matmul`."""
    a, b = promote(left, right, at_least="int32")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul needs matching inner sizes, but got shapes {a.shape} and {b.shape}.")
    if not dtypes.is_float(a.dtype):
        return _integer_matmul(a, b)
    if b.ndim <= 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), len(b)))
        return reshape(stacked_matmul(rows, reshape(b, (len(b), math.prod(b.shape[1:])))), a.shape[:-1] + b.shape[1:])
    matrix = reshape(a, (1, len(a))) if a.ndim == 1 else a
    stack = joint_shape("matmul", [Tensor(matrix.shape[:-2], a.dtype), Tensor(b.shape[:-2], b.dtype)])
    result = stacked_matmul(broadcast(matrix, stack + matrix.shape[-2:]), broadcast(b, stack + b.shape[-2:]))
    return reshape(result, stack + a.shape[-2:-1] + b.shape[-1:])


def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A matmul of integers, which the GPU's libraries lack. As in a sum, the result has at least 32 bits."""
    dtype = dtypes.accumulator(a.dtype)
    if dtype == "int32":  # float64 holds these exactly
        return cast(matmul(cast(a, "float64"), cast(b, "float64")), dtype)
    if b.ndim == 1:
        return reduce("sum", cast(a, dtype) * b, -1)
    rows = b if a.ndim == 1 else reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return reduce("sum", cast(reshape(a, (*a.shape, 1)), dtype) * rows, -2)


def evaluate_matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    flip: Sequence[bool],
    dtype: str,
    relu: bool = False,
    out: Array | None = None,
) -> Array:
    """The NumPy rule. The compiler may have moved a `bias` and a `relu` into the node."""
    result = np.matmul(a.mT if flip[0] else a, b.mT if flip[1] else b, out=out)
    if bias is not None:
        result += bias.reshape(-1)
    return np.maximum(result, 0, out=result) if relu else result


def _spec(a: Tensor, b: Tensor, *bias: Tensor, flip: tuple[bool, bool], dtype: str, relu: bool = False) -> Spec:
    return (*a.shape[:-2], a.shape[-1 if flip[0] else -2], b.shape[-2 if flip[1] else -1]), dtype


def _gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip: tuple[bool, bool], dtype: str) -> Sequence[Tensor]:
    g = cast(g, a.dtype)
    da = stacked_matmul(b, g, (flip[1], True)) if flip[0] else stacked_matmul(g, b, (False, not flip[1]))
    db = stacked_matmul(g, a, (True, flip[0])) if flip[1] else stacked_matmul(a, g, (not flip[0], False))
    return da, db


def _axes(a: Tensor, b: Tensor, y: Tensor, flip: tuple[bool, bool], dtype: str) -> list[Labels]:
    return [[*range(y.ndim - 2), *axes] for axes in ("km" if flip[0] else "mk", "nk" if flip[1] else "kn", "mn")]


def _cost(a: Tensor, b: Tensor, *rest: Tensor) -> float:
    """The multiply-adds. For a stack of s matmuls the three sizes multiply to s^3 (mkn)^2, whichever are flipped."""
    y = rest[-1]
    return math.sqrt(a.size * b.size * y.size / max(math.prod(y.shape[:-2]), 1))


MATMUL = Primitive(
    "matmul", Kind.LIBRARY, _spec, evaluate_matmul, _gradient, axes=_axes, cost=_cost, takes_huge_tensors=True
)
