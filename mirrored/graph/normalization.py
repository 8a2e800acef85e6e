"""Softmax and normalization.

They are made of primitives, so they partition and fuse with their neighbours, but have gradients of their
own, which take fewer passes over memory than the chain rule would. Statistics are never in half precision.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from mirrored.graph import dtypes
from mirrored.graph.custom import Rule, stop_gradient, with_gradient
from mirrored.graph.elementwise import apply, cast, where
from mirrored.graph.reductions import Axes, reduce, sum_to
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` as a float of at least 32 bits."""
    return cast(x, "float64" if x.dtype == "float64" else "float32")


def _total(x: Tensor, axis: Axes) -> Tensor:
    return reduce("sum", x, axis, keepdims=True)


def _staged_total(x: Tensor, axis: Axes) -> Tensor:
    """Sum over pixels and then over a group's channels, since the first sum can then read whole rows of memory."""
    axes = axes_of(axis, x.ndim)
    row = _row_axes(axes, x.ndim)
    return _total(x, axes) if 0 in axes else _total(_total(x, [a for a in axes if a not in row]), row)


def _row_axes(axes: Sequence[int], ndim: int) -> list[int]:
    """Those of the axes that are contiguous at the end of the shape."""
    return [a for a in axes if set(range(a, ndim)) <= set(axes)]


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(reduce("max", x, axis, keepdims=True))


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The softmax along `axis`, in at least float32."""
    x = widen(x)
    powers = apply("exp", _shifted(x, axis))
    y = powers / _total(powers, axis)
    return with_gradient([y], [x], lambda g: [y * (g - _total(g * y, axis))])[0]


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of the softmax along `axis`, in at least float32."""
    x = widen(x)
    shifted = _shifted(x, axis)
    y = shifted - apply("log", _total(apply("exp", shifted), axis))
    return with_gradient([y], [x], lambda g: [g - apply("exp", y) * _total(g, axis)])[0]


def negative_log_likelihood(logits: Tensor, chosen: Tensor, axis: int) -> Tensor:
    """-log_softmax(logits) where `chosen` holds, which it does once along the axis. The axis is kept, with size 1."""
    x = widen(logits)
    top = stop_gradient(reduce("max", x, axis, keepdims=True))
    picked, powers = _total(where(chosen, x, 0), axis), apply("exp", x - top)
    total = _total(powers, axis)
    y = apply("log", total) - (picked - top)
    return with_gradient([y], [x], lambda g: [powers * (g / total) - where(chosen, g, 0)])[0]


def moments(x: Tensor, axis: Axes, summed: Callable[[Tensor, Axes], Tensor] = _staged_total) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in at least float32, with the reduced axes kept."""
    axes = axes_of(axis, x.ndim)
    share, wide = 1 / max(math.prod(x.shape[a] for a in axes), 1), widen(x)
    if len(_row_axes(axes, x.ndim)) == len(axes):  # a row is at hand for a second pass
        mean = summed(wide, axes) * share
        return mean, summed((wide - mean) ** 2, axes) * share
    # One pass, and one exchange between replicas. Twice the input's precision absorbs the cancellation.
    wider = cast(x, "float32" if x.dtype in dtypes.HALF_PRECISION else "float64")
    total, squares = summed(wider, axes), summed(wider**2, axes)
    mean = total * share
    return cast(mean, wide.dtype), cast(apply("relu", squares * share - mean**2), wide.dtype)


def normalize(x: Tensor, axis: Axes, scale: Tensor, offset: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset in the dtype of `x`, then the two `moments`.

    `scale` and `offset` broadcast against `x`, and may be scalars.
    """
    axes = axes_of(axis, x.ndim)
    share = 1 / max(math.prod(x.shape[a] for a in axes), 1)
    mean, variance = moments(x, axes)
    wide, scale, offset = widen(x), cast(scale, mean.dtype), cast(offset, mean.dtype)
    spread = apply("rsqrt", variance + epsilon)
    shapes = [(1,) * (x.ndim - weight.ndim) + weight.shape for weight in (scale, offset)]
    shared = [a for a in axes if all(shape[a] == 1 for shape in shapes)]
    form = partial(_by_channel, shared=shared) if shared else _by_element
    y, gradient = form(wide - mean, spread, scale, offset, axes, share)
    (y,) = with_gradient([y], [wide, scale, offset], gradient)
    return cast(y, x.dtype if dtypes.is_float(x.dtype) else y.dtype), mean, variance


def _by_element(
    centered: Tensor, spread: Tensor, scale: Tensor, offset: Tensor, axes: Sequence[int], share: float
) -> tuple[Tensor, Rule]:
    """The result and its gradient rule, where the weights vary along all the axes, as in layer normalization."""
    standard = centered * spread

    def gradient(g: Tensor) -> list[Tensor]:
        scaled = g * scale
        total, slope = _total(scaled, axes), _total(scaled * standard, axes)
        dx = (scaled - total * share - standard * (slope * share)) * spread
        return [dx, sum_to(g * standard, scale.shape), sum_to(g, offset.shape)]

    return standard * scale + offset, gradient


def _by_channel(
    centered: Tensor, spread: Tensor, scale: Tensor, offset: Tensor, axes: Sequence[int], share: float, shared: Axes
) -> tuple[Tensor, Rule]:
    """As `_by_element`, where the weights are constant along the `shared` axes, as in batch normalization.

    Two sums over those axes then give all three gradients, and the rest is arithmetic on one number a channel.
    """
    gain, others = spread * scale, [a for a in axes if a not in axes_of(shared, centered.ndim)]

    def gradient(g: Tensor) -> list[Tensor]:
        total, slope = _total(g, shared), _total(g * centered, shared) * spread
        shift, tilt = (_total(sums * gain, others) * share for sums in (total, slope))
        return [g * gain - shift - centered * (tilt * spread), sum_to(slope, scale.shape), sum_to(total, offset.shape)]

    return centered * gain + offset, gradient
