"""Primitives that work on each element alone. They broadcast as NumPy does."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES, Kind, Primitive, Spec, trailing_axes
from mirrored.graph.select import select
from mirrored.graph.tensor import Array, Shape, Tensor, as_tensor, constant
from mirrored.graph.trace import emit

# The narrowest dtype that `apply` brings each primitive's operands to. None casts them all to bool.
_LEAST_DTYPES: dict[str, str | None] = {}
# Abramowitz and Stegun's formula 7.1.26, highest power first: within 1.5e-7 of erf.
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_SCALARS = int, float, np.number, np.bool_


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def promote(*operands: Any, at_least: str = "bool") -> list[Tensor]:
    """The operands as tensors of one dtype. A plain number adapts to the tensors beside it."""
    given = {x.dtype if isinstance(x, Tensor) else "" for x in operands if type(x) not in (int, float)}
    if len(given) == 1 and dtypes.is_float(*given):  # as in most ops
        return [x if isinstance(x, Tensor) else constant(x, *given) for x in operands]
    values = [value if _is_scalar(value) else as_tensor(value) for value in operands]
    dtype = reduce(dtypes.promote, (v.dtype for v in values if isinstance(v, Tensor)), "bool")
    wants_float = at_least == "float32" or any(isinstance(v, float | np.floating) for v in values)
    integers = [v for v in values if isinstance(v, int | np.integer) and not isinstance(v, bool)]
    if wants_float and not dtypes.is_float(dtype):
        dtype = "float32"
    elif dtype == "bool" and (integers or at_least == "int32"):
        dtype = "int32"
    for value in () if dtypes.is_float(dtype) else integers:
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            dtype = dtypes.promote(dtype, constant(int(value)).dtype)
    return [cast(v, dtype) if isinstance(v, Tensor) else constant(v, dtype) for v in values]


def joint_shape(op: str, tensors: Sequence[Tensor]) -> Shape:
    """The shape that the tensors broadcast to. `op` names the operation in the error if they do not."""
    try:
        return _broadcast_shapes(*[tensor.shape for tensor in tensors])
    except ValueError:
        listed = " and ".join(str(tensor.shape) for tensor in tensors)
        raise ValueError(f"{op} needs shapes that broadcast together, but got {listed}.") from None


@lru_cache(4096)
def _broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)


def apply(op: str, *operands: Any) -> Tensor:
    """Apply an elementwise primitive by name, after promoting the operands. A few have their own functions below."""
    if op == "power" and _is_scalar(operands[1]) and operands[1] in (2, 3):
        square = apply("multiply", *promote(*operands)[:1] * 2)  # exact, and far cheaper than pow
        return square if operands[1] == 2 else square * operands[0]
    least = _LEAST_DTYPES[op]
    inputs = promote(*operands, at_least=least) if least else [cast(operand, "bool") for operand in operands]
    return emit(PRIMITIVES[op], inputs)


def cast(x: Any, dtype: str) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else emit(CAST, [x], dtype=dtype)
    return cast(as_tensor(x), dtype) if hasattr(x, "__tensor__") else constant(x, dtype)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    return emit(WHERE, [cast(condition, "bool"), *promote(a, b)])


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if joint_shape("broadcast_to", [x, Tensor(shape, x.dtype)]) != shape:
        raise ValueError(f"A tensor of shape {x.shape} cannot be broadcast to {shape}.")
    return x if x.shape == shape else emit(BROADCAST, [x], shape=shape)


def full(shape: Shape, value: float, dtype: str) -> Tensor:
    return broadcast(constant(value, dtype), shape)


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    """The gradient or, where there is none, zeros with the shape and dtype of `like`."""
    return full(like.shape, 0, like.dtype) if gradient is None else gradient


def uniform(key: Tensor, shape: Shape) -> Tensor:
    """float32 numbers in [0, 1) that depend only on the int64 `key` and each element's global index."""
    # The index is the sum of two small constants, cut where they are smallest together.
    cut = min(range(len(shape) + 1), key=lambda i: np.prod(shape[:i]) + np.prod(shape[i:]))
    low = np.arange(np.prod(shape[cut:], dtype=np.int64)).reshape(shape[cut:])
    high = np.arange(np.prod(shape[:cut], dtype=np.int64)).reshape(shape[:cut] + (1,) * low.ndim) * low.size
    return emit(UNIFORM, [key, constant(high, "int64") + constant(low, "int64")])


def _define(
    name: str,
    gradient: Callable[..., Sequence[Tensor | None]] | None = None,
    evaluate: Callable[..., Array] | None = None,
    *,
    least_dtype: str | None = "float32",
    result_dtype: str | None = None,
    infer: Callable[..., Spec] | None = None,
    instructions: int = 1,
) -> Primitive:
    """Register an elementwise primitive: by default NumPy's function of that name, in its last operand's dtype."""
    _LEAST_DTYPES[name] = least_dtype
    return Primitive(
        name,
        Kind.ELEMENTWISE,
        infer or partial(_broadcast_spec, name, result_dtype),
        evaluate or getattr(np, name),
        gradient,
        differentiable=gradient is not None,
        axes=trailing_axes,
        takes_huge_tensors=True,
        instructions=instructions,
    )


def _broadcast_spec(name: str, dtype: str | None, *operands: Tensor) -> Spec:
    return joint_shape(name, operands), dtype or operands[-1].dtype


def _erf(x: Array) -> Array:
    if x.dtype == np.float64:
        return np.vectorize(math.erf, otypes=[np.float64])(x)
    size = np.abs(x, dtype=np.float64)
    t = 1 / (1 + 0.3275911 * size)
    total = 0 * t
    for coefficient in _ERF_COEFFICIENTS:
        total = (total + coefficient) * t
    return np.sign(x) * (1 - total * np.exp(-size * size))


def _mix(z: Array) -> Array:
    """SplitMix64's output function."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _uniform(key: Array, index: Array) -> Array:
    bits = _mix(_mix(key.astype(np.uint64)) + index.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


def _winners_share(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The gradient of `a` in `maximum(a, b)`. A tie gives each side half."""
    return where(a > b, g, where(a == b, g * 0.5, 0))


def _losers_share(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, g, where(a == b, g * 0.5, 0))


def _power_gradient(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
    return where(b == 0, 0, g * b * a ** (b - 1)), g * y * apply("log", where(a == 0, 1, a))


_on_floats = _define
_on_integers = partial(_define, least_dtype="int32")
_on_any = partial(_define, least_dtype="bool")

ADD = _on_integers("add", lambda g, y, a, b: (g, g))
SUBTRACT = _on_integers("subtract", lambda g, y, a, b: (g, -g))
MULTIPLY = _on_any("multiply", lambda g, y, a, b: (g * b, g * a))
DIVIDE = _on_floats("divide", lambda g, y, a, b: (g / b, -g * y / b), instructions=6)
NEGATIVE = _on_integers("negative", lambda g, y, x: [-g])
RELU = _on_integers("relu", lambda g, y, x: [where(y > 0, g, 0)], lambda x: np.maximum(x, 0))
_on_integers("mod", lambda g, y, a, b: (g, -g * (a // b)))
_on_integers("floor_divide")
_on_integers("power", _power_gradient, instructions=24)
_on_integers("abs", lambda g, y, x: [g * apply("sign", x)])
_on_integers("sign")
_on_any("maximum", lambda g, y, a, b: (_winners_share(g, a, b), _winners_share(g, b, a)))
_on_any("minimum", lambda g, y, a, b: (_losers_share(g, a, b), _losers_share(g, b, a)))

_on_floats("exp", lambda g, y, x: [g * y], instructions=6)
_on_floats("expm1", lambda g, y, x: [g * (y + 1)], instructions=14)
_on_floats("log", lambda g, y, x: [g / x], instructions=14)
_on_floats("log1p", lambda g, y, x: [g / (x + 1)], instructions=14)
_on_floats("sqrt", lambda g, y, x: [g * 0.5 / y], instructions=6)
_on_floats("rsqrt", lambda g, y, x: [g * y * -0.5 / x], lambda x: 1 / np.sqrt(x))
_on_floats("sin", lambda g, y, x: [g * apply("cos", x)], instructions=24)
_on_floats("cos", lambda g, y, x: [-g * apply("sin", x)], instructions=24)
_on_floats("arctan2", lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)), instructions=24)
_on_floats("tanh", lambda g, y, x: [g * (1 - y * y)], instructions=14)
_on_floats("sigmoid", lambda g, y, x: [g * y * (1 - y)], lambda x: 1 / (1 + np.exp(-x)), instructions=6)
_on_floats("erf", lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x))], _erf, instructions=14)
_on_floats("floor")
_on_floats("ceil")
_on_floats("round", evaluate=np.rint)

for _name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite"):
    _on_any(_name, result_dtype="bool")
for _name in ("logical_and", "logical_or", "logical_not"):
    _define(_name, least_dtype=None)

WHERE = _on_any("where", lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)), select)
CAST = _on_any("cast", lambda g, y, x, dtype: [g], lambda x, **_: x, infer=lambda x, dtype, **_: (x.shape, dtype))
BROADCAST = _on_any("broadcast", lambda g, y, x, shape: [g], np.broadcast_to, infer=lambda x, shape: (shape, x.dtype))
UNIFORM = _define("uniform", evaluate=_uniform, result_dtype="float32", instructions=22)
