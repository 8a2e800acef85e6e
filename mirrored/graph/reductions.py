"""Reductions, and the checks that are built on them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import broadcast, cast, where
from mirrored.graph.primitive import PRIMITIVES, Kind, Primitive, Spec, trailing_axes
from mirrored.graph.shapes import axes_of, reshape
from mirrored.graph.tensor import Array, Shape, Tensor, constant
from mirrored.graph.trace import current_trace, emit

Axes = int | Sequence[int] | None


def reduce(op: str, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Reduce by "sum", "prod", "max" or "min". 16-bit floats and small integers accumulate in 32 bits."""
    axes = axes_of(axis, x.ndim)
    wide = cast(x, dtypes.accumulator(x.dtype))
    if long_axes := tuple(a for a in axes if x.shape[a] != 1):
        wide = emit(PRIMITIVES[op], [wide], axes=long_axes)
    result = cast(wide, x.dtype) if dtypes.is_float(x.dtype) or op in ("max", "min") else wide
    return result if keepdims else reshape(result, [s for a, s in enumerate(x.shape) if a not in axes])


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    dtype = x.dtype if dtypes.is_float(x.dtype) else "float32"
    count = math.prod(x.shape[a] for a in axes_of(axis, x.ndim))
    average = reduce("sum", cast(x, dtypes.widened(dtype)), axis, keepdims) / count
    return cast(average, dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [a for a, size in enumerate(aligned) if size == 1], keepdims=True), shape)


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    """Whether no float in any of the tensors is infinite or NaN."""
    floats = [tensor for tensor in tensors if dtypes.is_float(tensor.dtype) and tensor.size]
    return emit(ALL_FINITE, floats) if floats else constant(True)


def max_abs(tensors: Sequence[Tensor]) -> Tensor:
    """At least the largest magnitude in these tensors, as a float32, or NaN if one holds that. It takes one kernel.

    The compiler may put a looser bound in its place, where that reads far less.
    """
    present = [tensor for tensor in tensors if tensor.size]
    return emit(MAX_ABS, present) if present else constant(0.0)


def require(valid: Tensor, values: Tensor, message: str) -> None:
    """Raise ValueError unless all of `valid` holds. One of the offending `values` replaces "{value}".

    In a compiled step the error comes when the host next looks. The bad step, and any queued behind it,
    change no variable.
    """
    wide = cast(values, "float64")
    offenders = where(wide > -np.inf, wide, np.inf)  # -inf stands for "none", and NaN would be lost
    worst = reduce("max", where(valid, -np.inf, offenders))
    trace = current_trace()
    if trace is None or trace.is_immediate or trace.is_constant(worst):
        raise_if_failed(float(worst), message)
    else:
        trace.checks.append((worst, message))


def raise_if_failed(worst: float, message: str) -> None:
    if worst > -np.inf:
        raise ValueError(message.replace("{value}", "NaN or infinity" if worst == np.inf else f"{worst:.10g}"))


def _define(name: str, joined_by: str, gradient: Callable[..., list[Tensor]]) -> Primitive:
    """A reduction over the attribute `axes`, which stay in its result with size 1."""

    def infer(x: Tensor, axes: tuple[int, ...]) -> Spec:
        return tuple(1 if a in axes else size for a, size in enumerate(x.shape)), x.dtype

    def evaluate(x: Array, axes: tuple[int, ...]) -> Array:
        # Down a column NumPy adds one value at a time, which in float32 drifts with the row count.
        dtype = np.float64 if name == "sum" and x.dtype == np.float32 else x.dtype
        initial = dtypes.reduction_identity(name, x.dtype.name)
        return getattr(np, joined_by).reduce(x, axes, dtype, keepdims=True, initial=initial)

    return Primitive(
        name,
        Kind.REDUCTION,
        infer,
        evaluate,
        gradient,
        axes=trailing_axes,
        takes_huge_tensors=True,
        joined_by=joined_by,
    )


def _extreme_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    """The gradient of a maximum or a minimum, which ties share equally."""
    return [where(x == y, g / reduce("sum", x == y, axes, keepdims=True), 0)]


def _prod_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    """The gradient of a product: that of the other elements, computed without dividing by zero."""
    nonzero = where(x == 0, 1, x)
    other_zeros = reduce("sum", x == 0, axes, keepdims=True) - (x == 0)
    return [where(other_zeros > 0, 0, g * reduce("prod", nonzero, axes, keepdims=True) / nonzero)]


SUM = _define("sum", "add", lambda g, y, x, axes: [broadcast(g, x.shape)])
_define("prod", "multiply", _prod_gradient)
_define("max", "maximum", _extreme_gradient)
_define("min", "minimum", _extreme_gradient)

ALL_FINITE = Primitive(
    "all_finite",
    Kind.LIGHT,
    infer=lambda *tensors: ((), "bool"),
    evaluate=lambda *arrays: all(np.isfinite(array).all() for array in arrays),
    differentiable=False,
)
MAX_ABS = Primitive(
    "max_abs",
    Kind.LIGHT,
    infer=lambda *tensors: ((), "float32"),
    evaluate=lambda *arrays: np.max([np.abs(array).max() for array in arrays]),
    differentiable=False,
)
