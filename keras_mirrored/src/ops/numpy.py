"""NumPy's functions. Keras composes those that are not here from those that are."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from keras.src.backend.common import standardize_dtype
from keras.src.backend.common.backend_utils import vectorize_impl
from keras.src.backend.config import floatx

from keras_mirrored.src.ops.on_host import nextafter as nextafter
from keras_mirrored.src.ops.on_host import nonzero as nonzero
from keras_mirrored.src.ops.on_host import unique as unique
from keras_mirrored.src.ops.on_host import view as view
from keras_mirrored.src.ops.promotion import (
    adapt_all,
    adapted,
    creating,
    floating,
    joint_dtype,
    numeric,
    operand,
    same,
    summed,
)
from keras_mirrored.src.tensors import cast, convert_to_tensor
from mirrored import ops
from mirrored.graph import dtypes, shapes
from mirrored.graph.tensor import Tensor

globals().update(
    adapt_all("all any argmax argmin argsort count_nonzero isfinite isinf isnan logical_not ndim size"),
    **adapt_all("bincount broadcast_to diag diagonal expand_dims flip moveaxis pad ravel repeat reshape roll rot90"),
    **adapt_all("sort split squeeze swapaxes tile transpose tril triu full_like ones_like zeros_like slogdet"),
    **adapt_all("abs absolute bitwise_invert bitwise_not diff max min nan_to_num negative round sign trunc", 1, same),
    **adapt_all("cumprod cumsum square", 1, numeric),
    **adapt_all("prod sum trace", 1, summed),
    **adapt_all("arccos arccosh arcsin arcsinh arctan arctanh cos cosh sin sinc sinh tan tanh", 1, floating),
    **adapt_all("ceil exp exp2 expm1 floor i0 log log10 log1p log2 reciprocal sqrt", 1, floating),
    **adapt_all("mean median percentile quantile std var", 1, floating),
    **adapt_all("equal greater greater_equal isclose less less_equal not_equal logical_and logical_or logical_xor", 2),
    **adapt_all("digitize isin searchsorted take take_along_axis", 2),
    **adapt_all("add append cross dot inner kron maximum minimum multiply outer subtract tensordot", 2, same),
    **adapt_all("bitwise_and bitwise_or bitwise_xor", 2, same),
    **adapt_all("bitwise_left_shift bitwise_right_shift floor_divide left_shift mod power right_shift", 2, numeric),
    **adapt_all("arctan2 divide divide_no_nan heaviside logaddexp logaddexp2 true_divide", 2, floating),
)


def _unary(rule: Callable[[str], str] | None = None) -> Callable[[Any], Any]:
    return partial(adapted, count=1, rule=rule)


def _binary(rule: Callable[[str], str]) -> Callable[[Any], Any]:
    return partial(adapted, count=2, rule=rule)


# Creation

array = convert_to_tensor
eye, full, linspace = creating(ops.eye), creating(ops.full), creating(ops.linspace)
ones, tri = creating(ops.ones), creating(ops.tri)
empty = zeros = creating(ops.zeros)


def identity(n: int, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    bounds = [operand(bound) for bound in (start, stop, step)]
    return ops.arange(start, stop, step, standardize_dtype(dtype or joint_dtype(*bounds)))


def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10, dtype: Any = None, axis: int = 0
) -> Tensor:
    return cast(np.logspace(np.asarray(start), np.asarray(stop), num, endpoint, base, axis=axis), dtype)


def bartlett(x: Any) -> Tensor:
    return cast(np.bartlett(int(x)), floatx())


def kaiser(x: Any, beta: float) -> Tensor:
    return cast(np.kaiser(int(x), float(beta)), floatx())


def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    return ops.meshgrid(*map(convert_to_tensor, x), indexing=indexing)


@_unary()
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    powers = np.arange(len(x) if N is None else N)[:: 1 if increasing else -1]
    return ops.cast(x[:, None] ** ops.cast(powers, numeric(x.dtype)), x.dtype)


# Joining and choosing


def _promoted(xs: Sequence[Any]) -> list[Tensor]:
    operands = [operand(x) for x in xs]
    return [cast(x, joint_dtype(*operands)) for x in operands]


def concatenate(xs: Sequence[Any], axis: int | None = 0) -> Tensor:
    return ops.concatenate([ops.ravel(x) if axis is None else x for x in _promoted(xs)], axis or 0)


def stack(x: Sequence[Any], axis: int = 0) -> Tensor:
    return ops.stack(_promoted(x), axis)


def _at_least(xs: Sequence[Any], ndim: int) -> list[Tensor]:
    return [ops.reshape(x, (1,) * (ndim - x.ndim) + x.shape) for x in _promoted(xs)]


def hstack(xs: Sequence[Any]) -> Tensor:
    parts = _at_least(xs, 1)
    return ops.concatenate(parts, int(parts[0].ndim > 1))


def vstack(xs: Sequence[Any]) -> Tensor:
    return ops.concatenate(_at_least(xs, 2))


def column_stack(xs: Sequence[Any]) -> Tensor:
    return ops.concatenate([x if x.ndim > 1 else ops.reshape(x, (-1, 1)) for x in _promoted(xs)], 1)


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("`where` takes both `x1` and `x2`, or neither, but got only one.")
    return ops.where(convert_to_tensor(condition), *_promoted([x1, x2]))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return reduce(lambda otherwise, pair: where(pair[0], pair[1], otherwise), pairs, default)


# Arithmetic


@_unary(numeric)
def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    return ops.clip(x, operand(x_min), operand(x_max))


def _product_dtype(operands: Sequence[Tensor]) -> str:
    """Quantized layers multiply int8, and expect int32."""
    return "int32" if {x.dtype for x in operands} == {"int8"} and len(operands) > 1 else joint_dtype(*operands)


def matmul(x1: Any, x2: Any) -> Tensor:
    operands = [convert_to_tensor(x1), convert_to_tensor(x2)]
    return ops.cast(ops.matmul(*operands), _product_dtype(operands))


def einsum(subscripts: str, *operands: Any, **kwargs: Any) -> Tensor:
    tensors = [convert_to_tensor(x) for x in operands]
    return ops.cast(ops.einsum(subscripts, *tensors), _product_dtype(tensors))


@_binary(same)
def vdot(x1: Any, x2: Any) -> Tensor:
    return ops.dot(ops.ravel(x1), ops.ravel(x2))


def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    x, weights = convert_to_tensor(x), operand(weights)
    dtype = floating(joint_dtype(x, weights))
    return ops.cast(ops.average(ops.cast(x, dtypes.widened(dtype)), axis, weights), dtype)


@_unary(same)
def ptp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return ops.max(x, axis, keepdims) - ops.min(x, axis, keepdims)


@_unary(floating)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = ops.moveaxis(ops.cast(y, dtypes.widened(floating(y.dtype))), axis, -1)
    if x is not None:
        x = convert_to_tensor(x)
        dx = ops.diff(x if x.ndim == 1 else ops.moveaxis(x, axis, -1))
    return ops.sum((heights[..., 1:] + heights[..., :-1]) * dx, -1) / 2


@_binary(same)
def lcm(x1: Any, x2: Any) -> Tensor:
    from keras.src.ops.numpy import gcd  # Keras imports this module first

    divisor = gcd(x1, x2)
    return ops.abs(x1 // ops.where(divisor == 0, 1, divisor) * x2)


@_unary(floating)
def ldexp(x1: Any, x2: Any) -> Tensor:
    exponent = convert_to_tensor(x2)
    if dtypes.is_float(exponent.dtype):
        raise TypeError(f"ldexp exponent must be an integer type, but got {exponent.dtype}.")
    return ops.cast(x1, "float64") * 2 ** ops.cast(exponent, "float64")


def histogram(x: Any, bins: int = 10, range: Any = None) -> tuple[Tensor, Tensor]:
    """The counts and the edges. Keras's own composition cannot find the range in a step."""
    values = ops.ravel(cast(x, floating(convert_to_tensor(x).dtype)))
    low, high = (cast(end, values.dtype) for end in range or (ops.min(values), ops.max(values)))
    margin = ops.cast(low == high, values.dtype) / 2
    shares = ops.linspace(0, 1, bins + 1, dtype=values.dtype)
    edges = (low - margin) * (1 - shares) + (high + margin) * shares
    numbers = ops.where(values == edges[-1], bins, ops.searchsorted(edges, values, "right")) - 1
    return ops.segment_sum(ops.ones(values.shape, "int32"), numbers, bins), edges


def unravel_index(indices: Any, shape: Sequence[int]) -> tuple[Tensor, ...]:
    flat = convert_to_tensor(indices)
    return tuple(cast(flat // math.prod(shape[a + 1 :]) % size, flat.dtype) for a, size in enumerate(shape))


# Tests and parts of numbers. Most are trivial, since no tensor is complex.

copy = real = conj = conjugate = adapted(lambda x: shapes.identity(convert_to_tensor(x)))
imag = adapted(ops.zeros_like)
isreal = adapted(lambda x: ops.ones_like(x, "bool"))
isposinf = adapted(lambda x: ops.equal(x, math.inf))
isneginf = adapted(lambda x: ops.equal(x, -math.inf))
signbit = adapted(lambda x: ops.less(x, 0) | (ops.reciprocal(x) < 0))


def vectorize(pyfunc: Callable[..., Any], *, excluded: Any = None, signature: str | None = None) -> Any:
    def over_rows(function: Callable[..., Any], in_axes: Sequence[int | None]) -> Callable[..., Any]:
        def mapped(*args: Any) -> Any:
            moving = {place: x for place, x in enumerate(args) if in_axes[place] is not None}
            return ops.map(lambda rows: function(*(rows.get(place, x) for place, x in enumerate(args))), moving)

        return mapped

    return vectorize_impl(pyfunc, over_rows, excluded=excluded, signature=signature)
