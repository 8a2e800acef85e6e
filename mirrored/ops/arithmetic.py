"""Elementwise arithmetic, comparisons and logic, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph import dtypes, elementwise
from mirrored.graph.elementwise import apply, promote
from mirrored.graph.normalization import widen
from mirrored.graph.operators import METHODS
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import rounded_like, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.integers import LONG_INTEGERS, widen_exactly, widen_integers


def _named(op: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    """Register a generated function as an op, with the name and docstring that a `def` would have given it."""
    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc
    return operation(op)


def _unary(name: str, doc: str) -> Callable[[Any], Tensor]:
    def op(x: Any) -> Tensor:
        return apply(name, to_tensor(x))

    return _named(op, name, doc)


def _binary(name: str, doc: str) -> Callable[[Any, Any], Tensor]:
    def op(x1: Any, x2: Any) -> Tensor:
        return apply(name, x1, x2)

    return _named(op, name, doc)


add = _binary("add", "`x1 + x2`, element by element.")
subtract = _binary("subtract", "`x1 - x2`, element by element.")
multiply = _binary("multiply", "`x1 * x2`, element by element.")
divide = true_divide = _binary("divide", "`x1 / x2`, element by element. Integers give floats.")
floor_divide = _binary("floor_divide", "`x1 // x2`: the quotient, rounded down.")
mod = _binary("mod", "`x1 % x2`: the remainder, which has the sign of `x2`.")
power = _binary("power", "`x1 ** x2`, element by element.")
maximum = _binary("maximum", "The larger of `x1` and `x2`, element by element.")
minimum = _binary("minimum", "The smaller of `x1` and `x2`, element by element.")
arctan2 = _binary("arctan2", "The angle of the point (x=`x2`, y=`x1`), in radians from -π to π.")

abs = absolute = _unary("abs", "The absolute value of each element.")
negative = _unary("negative", "`-x`, element by element.")
sign = _unary("sign", "-1 where `x` is negative, 1 where it is positive, and 0 where it is zero.")
sqrt = _unary("sqrt", "The square root of each element.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`, element by element.")
exp = _unary("exp", "e to the power of each element.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate even where `x` is near 0.")
log = _unary("log", "The natural logarithm of each element.")
log1p = _unary("log1p", "`log(1 + x)`, accurate even where `x` is near 0.")
sin = _unary("sin", "The sine of each element, which is in radians.")
cos = _unary("cos", "The cosine of each element, which is in radians.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")
erf = _unary("erf", "The Gauss error function of each element.")

equal = _binary("equal", "`x1 == x2`, as a boolean tensor.")
not_equal = _binary("not_equal", "`x1 != x2`, as a boolean tensor.")
less = _binary("less", "`x1 < x2`, as a boolean tensor.")
less_equal = _binary("less_equal", "`x1 <= x2`, as a boolean tensor.")
greater = _binary("greater", "`x1 > x2`, as a boolean tensor.")
greater_equal = _binary("greater_equal", "`x1 >= x2`, as a boolean tensor.")
logical_and = _binary("logical_and", "True where both `x1` and `x2` are nonzero.")
logical_or = _binary("logical_or", "True where `x1`, `x2` or both are nonzero.")
logical_not = _unary("logical_not", "True where `x` is zero.")
isfinite = _unary("isfinite", "True where `x` is neither infinite nor NaN.")


@operation
def floor(x: Any) -> Tensor:
    """Rounds down. Integers of 32 bits or more stay integers."""
    x = to_tensor(x)
    return x if x.dtype in LONG_INTEGERS else apply("floor", x)


@operation
def ceil(x: Any) -> Tensor:
    """Rounds up. Integers of 32 bits or more stay integers."""
    x = to_tensor(x)
    return x if x.dtype in LONG_INTEGERS else apply("ceil", x)


@operation
def square(x: Any) -> Tensor:
    """`x * x`, element by element."""
    return to_tensor(x) ** 2


@operation
def reciprocal(x: Any) -> Tensor:
    """`1 / x`, element by element."""
    return 1 / to_tensor(x)


@operation
def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    """`x1 / x2`, but zero, with a gradient of zero, wherever `x2` is zero."""
    a, b = promote(x1, x2)
    return where(b == 0, 0, a / where(b == 0, 1, b))


@operation
def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    """Limit each element to the range from `x_min` to `x_max`. Either bound may be None."""
    x = to_tensor(x) if x_min is None else maximum(x, x_min)
    return x if x_max is None else minimum(x, x_max)


@operation
def round(x: Any, decimals: int = 0) -> Tensor:
    """Round each element to `decimals` decimal places. Ties go to the even neighbour."""
    x = to_tensor(x)
    if not dtypes.is_float(x.dtype):
        return x if decimals >= 0 else _round_integers(x, 10**-decimals)
    if decimals == 0:
        return apply("round", x)
    wide, unit = widen(x), 10.0 ** math.fabs(decimals)
    result = apply("round", wide * unit) / unit if decimals > 0 else apply("round", wide / unit) * unit
    return elementwise.cast(result, x.dtype)


def _round_integers(x: Tensor, unit: int) -> Tensor:
    if unit >= 2**63:
        return where(True, elementwise.cast(0, x.dtype), x)
    wide = elementwise.cast(x, "int64")
    units, rest = wide // unit, wide % unit
    rounds_up = (rest > unit // 2) | ((rest == unit // 2) & (units % 2 == 1))
    return elementwise.cast(where(rounds_up, units + 1, units) * unit, widen_integers(x).dtype)


@operation
def log2(x: Any) -> Tensor:
    """The base-2 logarithm of each element."""
    x = to_tensor(x)
    return rounded_like(log(widen(x)) / math.log(2), x)


@operation
def log10(x: Any) -> Tensor:
    """The base-10 logarithm of each element."""
    x = to_tensor(x)
    return rounded_like(log(widen(x)) / math.log(10), x)


@operation
def logaddexp(x1: Any, x2: Any) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    x1, x2 = promote(x1, x2)
    a, b = widen(x1), widen(x2)
    gap = where(a == b, 0, abs(a - b))  # inf - inf would be NaN
    return rounded_like(maximum(a, b) + log1p(exp(-gap)), x1)


@operation
def tan(x: Any) -> Tensor:
    """The tangent of each element, which is in radians."""
    x = to_tensor(x)
    return rounded_like(sin(widen(x)) / cos(widen(x)), x)


@operation
def arctan(x: Any) -> Tensor:
    """The inverse tangent, in radians."""
    return arctan2(x, 1)


def _widely(name: str, doc: str, formula: Callable[[Tensor], Tensor]) -> Callable[[Any], Tensor]:
    """Make an op that computes `formula` in at least float32, and rounds only the result."""

    def op(x: Any) -> Tensor:
        return rounded_like(formula(widen(to_tensor(x))), to_tensor(x))

    return _named(op, name, doc)


arcsin = _widely("arcsin", "The inverse sine, in radians.", lambda x: arctan2(x, sqrt((1 - x) * (1 + x))))
arccos = _widely("arccos", "The inverse cosine, in radians.", lambda x: arctan2(sqrt((1 - x) * (1 + x)), x))
arctanh = _widely("arctanh", "The inverse of `tanh`.", lambda x: (log1p(x) - log1p(-x)) / 2)
sinh = _widely("sinh", "The hyperbolic sine of each element.", lambda x: (expm1(x) - expm1(-x)) / 2)
cosh = _widely("cosh", "The hyperbolic cosine of each element.", lambda x: (exp(x) + exp(-x)) / 2)
exp2 = _widely("exp2", "2 to the power of each element.", lambda x: 2**x)


@operation
def trunc(x: Any) -> Tensor:
    """Round each element towards zero."""
    x = to_tensor(x)
    return where(x < 0, ceil(x), floor(x)) if dtypes.is_float(x.dtype) else x


@operation
def nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replace NaN and infinities with numbers. By default, infinities become the dtype's extreme finite values."""
    x = to_tensor(x)
    if not dtypes.is_float(x.dtype):
        return x
    top = (2 - 2**-7) * 2.0**127 if x.dtype == "bfloat16" else float(np.finfo(x.dtype).max)
    finite = where(x == -np.inf, -top if neginf is None else neginf, where(isnan(x), nan, x))
    return where(x == np.inf, top if posinf is None else posinf, finite)


@operation
def isnan(x: Any) -> Tensor:
    """True where `x` is NaN."""
    x = to_tensor(x)
    return x != x


@operation
def isinf(x: Any) -> Tensor:
    """True where `x` is positive or negative infinity."""
    return abs(x) == np.inf


@operation
def isclose(x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where `|x1 - x2| <= atol + rtol * |x2|`. With `equal_nan`, two NaNs count as close."""
    a, b = map(widen_exactly, promote(x1, x2))
    close = (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@operation
def logical_xor(x1: Any, x2: Any) -> Tensor:
    """True where exactly one of `x1` and `x2` is nonzero."""
    return logical_not(x1) != logical_not(x2)


@operation
def where(condition: Any, x1: Any = None, x2: Any = None) -> Tensor:
    """`x1` where `condition` is true, and `x2` elsewhere. Unlike in NumPy, both are required."""
    if x1 is None or x2 is None:
        raise ValueError("where needs both x1 and x2: a compiled step cannot have a shape that depends on its data.")
    return elementwise.where(condition, x1, x2)


METHODS["round"] = round  # the primitive of that name takes no `decimals`
