"""Reductions along axes. 16-bit floats accumulate in float32, and only the result is rounded."""

import math
from typing import Any

import numpy as np

from mirrored.graph import dtypes, normalization, reductions, shapes
from mirrored.graph.custom import labelled, stop_gradient
from mirrored.graph.elementwise import BROADCAST, apply, broadcast, where
from mirrored.graph.normalization import widen
from mirrored.graph.operators import METHODS
from mirrored.graph.reductions import Axes, reduce
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import cast, rounded_like, to_tensor
from mirrored.ops.creation import positions
from mirrored.ops.dispatch import operation
from mirrored.ops.integers import widen_exactly
from mirrored.ops.shapes import squeeze


@operation
def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, or of all elements."""
    return reduce("sum", to_tensor(x), axis, keepdims)


@operation
def prod(x: Any, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    """The product along `axis`, or of all elements. `x` is first cast to `dtype`, if that is given."""
    return reduce("prod", to_tensor(x) if dtype is None else cast(x, dtype), axis, keepdims)


@operation
def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean along `axis`, or of all elements."""
    return reductions.mean(to_tensor(x), axis, keepdims)


@operation
def max(x: Any, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    """The maximum along `axis`, or of all elements. `initial` is a lower bound on the result."""
    result = reduce("max", to_tensor(x), axis, keepdims)
    return result if initial is None else apply("maximum", result, initial)


@operation
def min(x: Any, axis: Axes = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    """The minimum along `axis`, or of all elements. `initial` is an upper bound on the result."""
    result = reduce("min", to_tensor(x), axis, keepdims)
    return result if initial is None else apply("minimum", result, initial)


amax, amin = max, min


@operation
def average(x: Any, axis: Axes = None, weights: Any = None) -> Tensor:
    """The weighted mean along `axis`. `weights` has the shape of `x`, or is a vector along `axis`."""
    x = to_tensor(x)
    if weights is None:
        return mean(x, axis)
    shares = widen(to_tensor(weights))
    if shares.shape != x.shape:
        axes = shapes.axes_of(axis, x.ndim)
        if axis is None or len(axes) != 1 or shares.shape != (x.shape[axes[0]],):
            raise ValueError(f"Weights of shape {shares.shape} fit neither {x.shape} nor its axis {axis}.")
        shares = shapes.reshape(shares, shapes.replaced((1,) * x.ndim, axes[0], len(shares)))
    return rounded_like(sum(widen(x) * shares, axis) / sum(shares, axis), x)


@operation
def count_nonzero(x: Any, axis: Axes = None) -> Tensor:
    """The number of nonzero elements along `axis`, or in all of `x`."""
    return sum(cast(x, "bool"), axis)


@operation
def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element is nonzero, along `axis` or in all of `x`."""
    return sum(cast(x, "bool"), axis, keepdims) > 0


@operation
def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero, along `axis` or in all of `x`."""
    return sum(~cast(x, "bool"), axis, keepdims) == 0


def _finished(result: Tensor, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    """Round a reduction of `x` back to its dtype, and drop the reduced axes unless `keepdims`."""
    result = rounded_like(result, x)
    return result if keepdims else squeeze(result, shapes.axes_of(axis, x.ndim))


@operation
def moments(x: Any, axes: Axes, keepdims: bool = False, synchronized: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `axes`. They cover the global batch, whatever `synchronized` says."""
    x = to_tensor(x)
    exact = x if dtypes.is_float(x.dtype) else widen_exactly(x)
    both = labelled("moments", normalization.moments(exact, axes), exact, shapes.axes_of(axes, x.ndim))
    average, variance = (cast(y, widen(x).dtype) for y in both)
    if x.dtype == "float16":  # as in Keras, so that normalizing by it stays finite
        variance = apply("minimum", variance, float(np.finfo(np.float16).max))
    return _finished(average, x, axes, keepdims), _finished(variance, x, axes, keepdims)


def _variance(x: Tensor, axis: Axes) -> Tensor:
    wide = widen_exactly(x)
    return cast(mean((wide - mean(wide, axis, keepdims=True)) ** 2, axis, keepdims=True), widen(x).dtype)


@operation
def var(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The biased variance (divided by n) along `axis`, or of all elements."""
    x = to_tensor(x)
    return _finished(_variance(x, axis), x, axis, keepdims)


@operation
def std(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The square root of `var`, along `axis` or of all elements."""
    x = to_tensor(x)
    return _finished(apply("sqrt", _variance(x, axis)), x, axis, keepdims)


@operation
def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, or of all elements, without overflow."""
    x = to_tensor(x)
    top = stop_gradient(max(widen(x), axis, keepdims=True))
    shift = where(apply("isfinite", top), top, 0)
    total = sum(apply("exp", widen(x) - shift), axis, keepdims=True)
    return _finished(apply("log", total) + shift, x, axis, keepdims)


def vector_norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Any vector norm along one axis, or the Euclidean (Frobenius) norm over several."""
    size, is_vector = abs(widen(x)), len(shapes.axes_of(axis, x.ndim)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        result = apply("sqrt", sum(widen(x) ** 2, axis, keepdims=True))
    elif not is_vector or isinstance(ord, str):
        raise ValueError(f"norm takes a number as ord for one axis and 'fro' for several, but got {ord!r}.")
    elif math.isinf(ord):
        result = reduce("max" if ord > 0 else "min", size, axis, keepdims=True)
    elif ord in (0, 1):
        result = sum(size if ord else apply("sign", size), axis, keepdims=True)
    else:
        result = sum(size**ord, axis, keepdims=True) ** (1 / ord)
    return _finished(result, x, axis, keepdims)


def _first_extreme(op: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return shapes.reshape(_first_extreme(op, shapes.reshape(x, [-1]), 0, False), [1] * x.ndim * keepdims)
    wins = (x == reduce(op, x, axis, keepdims=True)) | (x != x)  # as in NumPy, NaN wins
    return min(where(wins, positions(x.shape[axis], axis, x.ndim), x.shape[axis]), axis, keepdims)


@operation
def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first maximum along `axis`, or in the flattened tensor."""
    return _first_extreme("max", to_tensor(x), axis, keepdims)


@operation
def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first minimum along `axis`, or in the flattened tensor."""
    return _first_extreme("min", to_tensor(x), axis, keepdims)


def _known_integer(x: Tensor) -> int | None:
    """The one value of all its elements, if a trace has filled it with an integer."""
    filler = x.node.inputs[0] if x.node and x.node.op is BROADCAST and not dtypes.is_float(x.dtype) else x
    return int(filler) if filler is not x and filler.data is not None and filler.size == 1 else None


def _running(op: str, identity: int, x: Any, axis: int | None, dtype: Any) -> Tensor:
    """A cumulative sum or product in log2(n) rounds: each combines elements `reach` apart, then doubles `reach`."""
    x = to_tensor(x) if dtype is None else cast(x, dtype)
    if axis is None:
        x, axis = shapes.reshape(x, [-1]), 0
    axis = shapes.axis_of(axis, x.ndim)
    result, length = cast(x, dtypes.accumulator(x.dtype)), x.shape[axis]
    if op == "add" and (step := _known_integer(x)) is not None:  # as when Keras numbers the rows of a causal mask
        return broadcast((cast(positions(length, axis, x.ndim), result.dtype) + 1) * step, x.shape)
    for reach in 2 ** np.arange((length - 1).bit_length() if length else 0):
        earlier = shapes.slice_axis(result, axis, range(length - reach))
        places = [range(reach if a == axis else 0, size) for a, size in enumerate(x.shape)]
        result = apply(op, result, shapes.pad(earlier, x.shape, places, identity))
    return rounded_like(result, x)


@operation
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The cumulative sum along `axis`, or of the flattened tensor."""
    return _running("add", 0, x, axis, dtype)


@operation
def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The cumulative product along `axis`, or of the flattened tensor."""
    return _running("multiply", 1, x, axis, dtype)


METHODS.update({op.__name__: op for op in (sum, prod, mean, var, std, max, min, argmax, argmin, all, any, cumsum)})
