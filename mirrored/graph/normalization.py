"""Softmax and normalization.

They are made of primitives, so they partition and fuse with their neighbours, but have gradients of their
own, which take fewer passes over memory than the chain rule would. Statistics are never in half precision.
"""

import math
from collections.abc import Callable

from mirrored.graph import dtypes
from mirrored.graph.custom import stop_gradient, with_gradient
from mirrored.graph.elementwise import apply, cast
from mirrored.graph.reductions import Axes, reduce, sum_to
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` as a float of at least 32 bits."""
    return cast(x, "float64" if x.dtype == "float64" else "float32")


def _total(x: Tensor, axis: Axes) -> Tensor:
    return reduce("sum", x, axis, keepdims=True)


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(reduce("max", x, axis, keepdims=True))


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """In at least float32, whatever `x` is."""
    x = widen(x)
    powers = apply("exp", _shifted(x, axis))
    y = powers / _total(powers, axis)
    return with_gradient([y], [x], lambda g: [y * (g - _total(g * y, axis))])[0]


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """In at least float32, whatever `x` is."""
    x = widen(x)
    shifted = _shifted(x, axis)
    y = shifted - apply("log", _total(apply("exp", shifted), axis))
    return with_gradient([y], [x], lambda g: [g - apply("exp", y) * _total(g, axis)])[0]


def moments(x: Tensor, axis: Axes, summed: Callable[[Tensor, Axes], Tensor] = _total) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in at least float32, with the reduced axes kept."""
    axes = axes_of(axis, x.ndim)
    share, wide = 1 / max(math.prod(x.shape[a] for a in axes), 1), widen(x)
    is_per_channel = 0 in axes and len(axes) < x.ndim  # as in batch normalization, wherever the channels are
    if x.ndim - 1 in axes and not is_per_channel:  # a row is at hand for a second pass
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
    standard = (wide - mean) * spread

    def centered(g: Tensor) -> Tensor:
        total, slope = _total(g, axes), _total(g * standard, axes)
        return g - total * share - standard * (slope * share)

    def gradient(g: Tensor) -> list[Tensor]:
        # Where the scale is the same all along the axes, its gradient and the offset's are the sums above.
        uniform = all(((1,) * x.ndim + scale.shape)[a - x.ndim] == 1 for a in axes)
        dx = centered(g) * spread * scale if uniform else centered(g * scale) * spread
        return [dx, sum_to(g * standard, scale.shape), sum_to(g, offset.shape)]

    (y,) = with_gradient([standard * scale + offset], [wide, scale, offset], gradient)
    return cast(y, x.dtype if dtypes.is_float(x.dtype) else y.dtype), mean, variance
