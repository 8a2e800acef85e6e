"""Rewrites for export: primitives that ONNX lacks, and ops whose usual trace depends on the length of an axis."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph import dtypes
from mirrored.graph.control.body import NO_FAULT
from mirrored.graph.custom import with_gradient
from mirrored.graph.indexing import take
from mirrored.graph.normalization import widen
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.shapes import axis_of, replaced
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import emit
from mirrored.ops import data_formats
from mirrored.ops.core import to_ints, to_tensor


class _Unlisted(Primitive):
    """A primitive that is not registered by name, since it exists only in traces for export."""

    def __post_init__(self) -> None:
        pass


# The ONNX operator `op_type`. Its result has the shape and dtype of the attribute `like`.
NATIVE = _Unlisted("native", Kind.LIGHT, lambda *_, like, **attrs: (like.shape, like.dtype))


def _native(op_type: str, *operands: Tensor, like: Tensor, **options: int) -> Tensor:
    return emit(NATIVE, operands, op_type=op_type, like=like, options=options)


# Primitives that ONNX lacks


def _expm1(x: Tensor) -> Tensor:
    half = ops.tanh(x / 2)
    return ops.where(abs(x) < 0.5, 2 * half / (1 - half), ops.exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    """log(1 + x), times a factor that corrects for the rounding of `1 + x`."""
    rounded = 1 + x
    return ops.where(rounded == 1, x, ops.log(rounded) * ops.where(abs(x) < 0.5, x / (rounded - 1), 1))


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    slope = ops.where((y == 0) & (x == 0), 0, y / x)
    angle = _native("Atan", slope, like=slope)
    return ops.where(x < 0, angle + ops.where(y < 0, constant(-math.pi, y.dtype), math.pi), angle)


def _mod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of the divisor, which ONNX offers only for integers."""
    is_float = dtypes.is_float(a.dtype)
    rest = _native("Mod", a, b, like=a + b, fmod=int(is_float))
    return ops.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest) if is_float else rest


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    multiple = a - a % b
    return ops.round(multiple / b) if dtypes.is_float(a.dtype) else _native("Div", multiple, b, like=multiple)


def _one_result(rule: Callable[..., Tensor | None]) -> Callable[..., list[Tensor] | None]:
    return lambda *operands: None if (y := rule(*operands)) is None else [y]


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "arctan2": _arctan2,
    "mod": _mod,
    "floor_divide": _floor_divide,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "not_equal": lambda a, b: ~(a == b),
    "isfinite": lambda x: abs(widen(x)) < np.inf,
    "relu": lambda x: None if dtypes.is_float(x.dtype) else ops.maximum(x, 0),
    "all_finite": lambda *tensors: ops.all(ops.stack([ops.all(ops.isfinite(x)) for x in tensors])),
}
# By the name of a primitive: its results in other terms, or None where it can stay.
LOWERINGS = {name: _one_result(rule) for name, rule in _RULES.items()}
LOWERINGS["print"] = lambda *operands, template: [NO_FAULT]  # `debug.print` is left out


# Ops whose usual trace has more nodes, or other tables, for a longer axis


def _with_gradient_of(usual: Tensor, y: Tensor) -> Tensor:
    """`y`, with the gradient of `usual`, which is pruned from the graph unless the model takes a gradient."""
    return with_gradient([y], [usual], lambda g: [g])[0] if dtypes.is_float(y.dtype) else y


def _cumsum(usual: Callable[..., Tensor], x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    result = usual(x, axis, dtype)
    values = ops.cast(ops.cast(x, dtype or to_tensor(x).dtype), result.dtype)
    values = values if axis is not None else ops.reshape(values, -1)
    if result.data is not None:  # Python may read it
        return result
    return _with_gradient_of(result, _native("CumSum", values, constant(axis or 0), like=result))


def _ranking(x: Tensor, count: int, axis: int, largest: bool) -> Tensor:
    """The indices of the `count` largest or smallest values, in order. The sort is stable."""
    like = Tensor(replaced(x.shape, axis, count), "int64")
    keys = x if dtypes.is_float(x.dtype) else ops.cast(x, "int64")
    order = _native("TopK", ops.stop_gradient(keys), constant([count], "int64"), like=like, axis=axis, largest=largest)
    return ops.cast(order, "int32")


def _argsort(usual: Callable[..., Tensor], x: Any, axis: int | None = -1) -> Tensor:
    values = to_tensor(x) if axis is not None else ops.reshape(x, -1)
    if values.data is not None:
        return usual(x, axis)
    along = axis_of(axis or 0, values.ndim)
    return _ranking(values, values.shape[along], along, largest=False)


def _sort(usual: Callable[..., Tensor], x: Any, axis: int | None = -1) -> Tensor:
    return ops.take_along_axis(x, ops.argsort(x, axis), axis)


def _top_k(usual: Callable[..., Any], x: Any, k: int, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    values = to_tensor(x)
    if values.data is not None or not values.ndim or not 0 <= k <= values.shape[-1]:
        return usual(x, k, *args, **kwargs)
    order = _ranking(values, k, values.ndim - 1, largest=True)
    return ops.take_along_axis(values, order, -1), order


def _resize(usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Nearest and bilinear resizing, with the source pixels computed in the graph so that any size works."""
    how = inspect.signature(usual).bind(*args, **kwargs).arguments
    interpolation = how.get("interpolation", "bilinear")
    is_special = any(how.get(name) for name in ("antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"))
    result = usual(*args, **kwargs)
    if is_special or interpolation not in ("nearest", "bilinear") or result.data is not None:
        return result
    x, data_format, sizes = to_tensor(how["images"]), how.get("data_format"), to_ints(how["size"])
    x = data_formats.to_channels_last(x, data_format, x.ndim - 3)
    for axis, size in ((-3, sizes[0]), (-2, sizes[-1])):
        x = _resampled(x, axis, size, interpolation)
    return data_formats.from_channels_last(ops.cast(x, result.dtype), data_format, x.ndim - 3)


def _resampled(x: Tensor, axis: int, size: int, interpolation: str) -> Tensor:
    """New pixel i lies at ((2i + 1) length - size) / (2 size) among the old ones. Integers keep that exact."""
    length = x.shape[axis]
    centers = (2 * ops.arange(size, dtype="int64") + 1) * length
    if interpolation == "nearest":
        return take(x, centers // (2 * size), axis, checked=True)
    below, rest = (centers - size) // (2 * size), (centers - size) % (2 * size)
    share = ops.reshape(rest / (2 * size), (size, *[1] * (-axis - 1)))
    first, second = (widen(take(x, ops.clip(at, 0, length - 1), axis, checked=True)) for at in (below, below + 1))
    return first * (1 - share) + second * share


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    ops.cumsum: _cumsum,
    ops.argsort: _argsort,
    ops.sort: _sort,
    ops.top_k: _top_k,
    ops.image.resize: _resize,
}
