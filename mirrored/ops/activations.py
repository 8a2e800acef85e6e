"""Activation functions. Those made of several primitives compute in at least float32, and round only the result."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from mirrored.graph import normalization
from mirrored.graph.custom import labelled, stop_gradient, with_gradient
from mirrored.graph.elementwise import apply, where
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import Axes, reduce
from mirrored.graph.shapes import axes_of
from mirrored.graph.tensor import Tensor
from mirrored.ops.arithmetic import clip, erf, exp, expm1, log1p, sign, sqrt, tanh
from mirrored.ops.core import rounded_like, to_tensor
from mirrored.ops.creation import positions
from mirrored.ops.dispatch import operation
from mirrored.ops.reductions import cumsum
from mirrored.ops.shapes import split
from mirrored.ops.sorting import sort


def _composite(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Register an op that computes in at least float32, and returns the dtype of its first argument."""

    @wraps(function)
    def op(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = to_tensor(x)
        return rounded_like(function(widen(x), *args, **kwargs), x)

    return operation(op)


@operation
def relu(x: Any) -> Tensor:
    """max(x, 0)"""
    return apply("relu", to_tensor(x))


@operation
def relu6(x: Any) -> Tensor:
    """min(max(x, 0), 6)"""
    x = to_tensor(x)
    return where(x >= 6, 6, relu(x))


@operation
def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))"""
    x = to_tensor(x)
    y = apply("sigmoid", x)
    y.logits = ("sigmoid", x)
    return y


@operation
def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """exp(x) / sum(exp(x)), along `axis`."""
    x = to_tensor(x)
    axes = axes_of(axis, x.ndim)
    y = rounded_like(labelled("softmax", [normalization.softmax(x, axes)], x, axes)[0], x)
    if axes == (x.ndim - 1,):
        y.logits = ("softmax", x)
    return y


@_composite
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """x - log(sum(exp(x))), along `axis`."""
    return normalization.log_softmax(x, axis)


@_composite
def leaky_relu(x: Tensor, negative_slope: float = 0.2) -> Tensor:
    """`x` above 0, and `negative_slope * x` below."""
    return where(x >= 0, x, x * negative_slope)


@_composite
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    # The branch that is not taken must stay finite, or its gradient is zero times infinity.
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@_composite
def selu(x: Tensor) -> Tensor:
    """1.0507 * elu(x, 1.6733), which keeps a mean of 0 and a variance of 1 under `LecunNormal` weights."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_composite
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))


@_composite
def gelu(x: Tensor, approximate: bool = True) -> Tensor:
    """`x` times the standard normal CDF of `x`. `approximate` computes the CDF with tanh instead of erf."""
    if not approximate:
        return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))
    bounded = clip(x, -10, 10)  # tanh has long saturated, and the cube cannot overflow
    return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (bounded + 0.044715 * bounded**3)))


@_composite
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)"""
    return x * sigmoid(x)


@_composite
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))"""
    return with_gradient([relu(x) + log1p(exp(-abs(x)))], [x], lambda g: [g * sigmoid(x)])[0]


@_composite
def log_sigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)), and finite where the sigmoid would round to 0."""
    return -softplus(-x)


@_composite
def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))"""
    return x * tanh(softplus(x))


@_composite
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)"""
    return x / (1 + abs(x))


@_composite
def squareplus(x: Tensor, b: float = 4) -> Tensor:
    """(x + sqrt(x² + b)) / 2"""
    return (x + sqrt(x * x + b)) / 2


@_composite
def hard_sigmoid(x: Tensor) -> Tensor:
    """clip(x / 6 + 1 / 2, 0, 1)"""
    return relu6(x + 3) / 6


@_composite
def hard_silu(x: Tensor) -> Tensor:
    """x * hard_sigmoid(x)"""
    return x * hard_sigmoid(x)


@_composite
def hard_tanh(x: Tensor) -> Tensor:
    """clip(x, -1, 1)"""
    return where(abs(x) > 1, sign(x), x)


@_composite
def hard_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """0 within `threshold` of 0, and `x` elsewhere."""
    return where(abs(x) <= threshold, 0, x)


@_composite
def soft_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """`x` moved towards 0 by `threshold`, but not past it."""
    return where(abs(x) <= threshold, 0, x - sign(x) * threshold)


@_composite
def tanh_shrink(x: Tensor) -> Tensor:
    """x - tanh(x)"""
    return x - tanh(x)


@operation
def glu(x: Any, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    values, gates = split(x, 2, axis)
    return rounded_like(widen(values) * sigmoid(widen(gates)), values)


@_composite
def threshold(x: Tensor, threshold: float, default_value: float) -> Tensor:
    """`x` above `threshold`, and `default_value` elsewhere."""
    return where(x > threshold, x, default_value)


@_composite
def sparse_plus(x: Tensor) -> Tensor:
    """0 below -1, `x` above 1, and (x + 1)² / 4 between."""
    return where(x >= 1, x, (clip(x, -1, 1) + 1) ** 2 / 4)


@_composite
def sparse_sigmoid(x: Tensor) -> Tensor:
    """clip((x + 1) / 2, 0, 1)"""
    return clip((x + 1) / 2, 0, 1)


@_composite
def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """A sparse alternative to softmax: the probability vector along `axis` that is nearest to `x`."""
    x = x - stop_gradient(reduce("max", x, axis, keepdims=True))
    totals = cumsum(-sort(-stop_gradient(x), axis), axis)
    cut = reduce("max", (totals - 1) / (positions(x.shape[axis], axis, x.ndim) + 1), axis, keepdims=True)
    kept = x > cut
    excess = reduce("sum", where(kept, x, 0), axis, keepdims=True) - 1
    return where(kept, x - excess / reduce("sum", kept, axis, keepdims=True), 0)


swish, hard_swish = silu, hard_silu
