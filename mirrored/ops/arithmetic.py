"""Ops on each element alone: arithmetic, comparisons and logic. They broadcast as NumPy's do."""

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


def _unary(name: str) -> Callable[[Any], Tensor]:
    def op(x: Any) -> Tensor:
        return apply(name, to_tensor(x))

    op.__name__ = op.__qualname__ = name
    return operation(op)


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def op(x1: Any, x2: Any) -> Tensor:
        return apply(name, x1, x2)

    op.__name__ = op.__qualname__ = name
    return operation(op)


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = true_divide = _binary("divide")
floor_divide = _binary("floor_divide")
mod = _binary("mod")
power = _binary("power")
maximum = _binary("maximum")
minimum = _binary("minimum")
arctan2 = _binary("arctan2")

abs = absolute = _unary("abs")
negative = _unary("negative")
sign = _unary("sign")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
sin = _unary("sin")
cos = _unary("cos")
tanh = _unary("tanh")
erf = _unary("erf")

equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_not = _unary("logical_not")
isfinite = _unary("isfinite")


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
    return to_tensor(x) ** 2


@operation
def reciprocal(x: Any) -> Tensor:
    return 1 / to_tensor(x)


@operation
def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    """`x1 / x2`, but zero, with a gradient of zero, wherever `x2` is zero."""
    a, b = promote(x1, x2)
    return where(b == 0, 0, a / where(b == 0, 1, b))


@operation
def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    """Either bound may be None."""
    x = to_tensor(x) if x_min is None else maximum(x, x_min)
    return x if x_max is None else minimum(x, x_max)


@operation
def round(x: Any, decimals: int = 0) -> Tensor:
    """Ties go to the even neighbour."""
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
    x = to_tensor(x)
    return rounded_like(log(widen(x)) / math.log(2), x)


@operation
def log10(x: Any) -> Tensor:
    x = to_tensor(x)
    return rounded_like(log(widen(x)) / math.log(10), x)


@operation
def logaddexp(x1: Any, x2: Any) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    x1, x2 = promote(x1, x2)
    a, b = widen(x1), widen(x2)
    gap = where(a == b, 0, abs(a - b))  # equal infinities have no difference
    return rounded_like(maximum(a, b) + log1p(exp(-gap)), x1)


@operation
def tan(x: Any) -> Tensor:
    x = to_tensor(x)
    return rounded_like(sin(widen(x)) / cos(widen(x)), x)


@operation
def arctan(x: Any) -> Tensor:
    return arctan2(x, 1)


def _widely(name: str, formula: Callable[[Tensor], Tensor]) -> Callable[[Any], Tensor]:
    """An op that is worked out in float32 or wider, and rounded once."""

    def op(x: Any) -> Tensor:
        return rounded_like(formula(widen(to_tensor(x))), to_tensor(x))

    op.__name__ = op.__qualname__ = name
    return operation(op)


arcsin = _widely("arcsin", lambda x: arctan2(x, sqrt((1 - x) * (1 + x))))
arccos = _widely("arccos", lambda x: arctan2(sqrt((1 - x) * (1 + x)), x))
arctanh = _widely("arctanh", lambda x: (log1p(x) - log1p(-x)) / 2)
sinh = _widely("sinh", lambda x: (expm1(x) - expm1(-x)) / 2)
cosh = _widely("cosh", lambda x: (exp(x) + exp(-x)) / 2)
exp2 = _widely("exp2", lambda x: 2**x)


@operation
def trunc(x: Any) -> Tensor:
    x = to_tensor(x)
    return where(x < 0, ceil(x), floor(x)) if dtypes.is_float(x.dtype) else x


@operation
def nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """The infinities default to the ends of the dtype's range."""
    x = to_tensor(x)
    if not dtypes.is_float(x.dtype):
        return x
    top = (2 - 2**-7) * 2.0**127 if x.dtype == "bfloat16" else float(np.finfo(x.dtype).max)
    finite = where(x == -np.inf, -top if neginf is None else neginf, where(isnan(x), nan, x))
    return where(x == np.inf, top if posinf is None else posinf, finite)


@operation
def isnan(x: Any) -> Tensor:
    x = to_tensor(x)
    return x != x


@operation
def isinf(x: Any) -> Tensor:
    return abs(x) == np.inf


@operation
def isclose(x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = map(widen_exactly, promote(x1, x2))
    close = (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@operation
def logical_xor(x1: Any, x2: Any) -> Tensor:
    return logical_not(x1) != logical_not(x2)


@operation
def where(condition: Any, x1: Any = None, x2: Any = None) -> Tensor:
    if x1 is None or x2 is None:
        raise ValueError("where needs both x1 and x2: a compiled step cannot have a shape that depends on its data.")
    return elementwise.where(condition, x1, x2)


METHODS["round"] = round  # the primitive of that name takes no `decimals`
