"""Special functions, element by element. They compute in at least float32, and round only the result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.graph.custom import with_gradient
from mirrored.graph.elementwise import promote
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import reduce, require
from mirrored.graph.tensor import Tensor, constant
from mirrored.ops.arithmetic import (
    cos,
    erf,
    exp,
    floor,
    log,
    log1p,
    logaddexp,
    maximum,
    minimum,
    round,
    sign,
    sin,
    sqrt,
    where,
)
from mirrored.ops.core import cast, rounded_like, stop_gradient, to_tensor
from mirrored.ops.dispatch import operation

# Abramowitz and Stegun's formula 6.1.41, which is Stirling's series, highest power first.
_STIRLING = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_GAMMAINC_TERMS, _GAMMAINC_LIMIT = 512, 1000


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _like(result: Tensor, x: Tensor) -> Tensor:
    """A float64 result in the dtype of `x`, or in float32 for integers."""
    return rounded_like(cast(result, widen(x).dtype), x)


@operation
def arcsinh(x: Any) -> Tensor:
    """The inverse of `sinh`."""
    x = to_tensor(x)
    wide = widen(x)
    size, far = abs(wide), abs(wide) > 1e9  # the square would overflow, and adding 1 changes nothing
    value = sign(wide) * where(far, log(size) + math.log(2), log1p(size + size**2 / (1 + sqrt(1 + size**2))))
    return rounded_like(with_gradient([value], [wide], lambda g: [g / sqrt(1 + wide**2)])[0], x)


@operation
def arccosh(x: Any) -> Tensor:
    """The inverse of `cosh`, for values of 1 or more."""
    x = to_tensor(x)
    wide = widen(x)
    return rounded_like(log1p(wide - 1 + sqrt(wide - 1) * sqrt(wide + 1)), x)


@operation
def sinc(x: Any) -> Tensor:
    """sin(πx) / (πx), and 1 at 0."""
    x = to_tensor(x)
    angle = math.pi * where(x == 0, 1, widen(x))
    return rounded_like(where(x == 0, 1, sin(angle) / angle), x)


@operation
def logaddexp2(x1: Any, x2: Any) -> Tensor:
    """log2(2 ** x1 + 2 ** x2), without overflow."""
    a, b = promote(x1, x2)
    return rounded_like(logaddexp(widen(a) * math.log(2), widen(b) * math.log(2)) / math.log(2), a)


@operation
def heaviside(x1: Any, x2: Any) -> Tensor:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    a, b = promote(x1, x2, at_least="float32")
    return where(a < 0, 0, where(a > 0, 1, where(a == 0, b, a)))


@operation
def erfc(x: Any) -> Tensor:
    """1 - erf(x). In the tail, where that difference is lost, it keeps five digits or more."""
    x = to_tensor(x)
    wide = widen(x)
    far = maximum(wide, 1.5)
    fraction = far
    for depth in range(24, 0, -1):  # Laplace's continued fraction
        fraction = far + depth / 2 / fraction
    value = where(wide > 1.5, exp(-(far**2)) / (math.sqrt(math.pi) * fraction), 1 - erf(wide))
    return rounded_like(with_gradient([value], [wide], lambda g: [g * exp(-(wide**2)) * -2 / math.sqrt(math.pi)])[0], x)


@operation
def erfinv(x: Any) -> Tensor:
    """The inverse of `erf`, to about float32's precision."""
    x = to_tensor(x)
    wide = widen(x)
    size = stop_gradient(abs(wide))
    spread = log1p(-(size**2))
    middle = 2 / (math.pi * 0.147) + spread / 2  # Winitzki's estimate is within 0.2%
    z = sqrt(-spread / 0.147 / (sqrt(middle**2 - spread / 0.147) + middle))
    for _ in range(3):  # Newton's method
        z = z + where(size < 0.9, size - erf(z), erfc(z) - (1 - size)) * exp(z**2) * (math.sqrt(math.pi) / 2)
    value = sign(wide) * where(size == 1, np.inf, z)
    (y,) = with_gradient([value], [wide], lambda g: [g * exp(y**2) * (math.sqrt(math.pi) / 2)])
    return rounded_like(y, x)


def _lgamma_of_positive(x: Tensor) -> Tensor:
    """Stirling's series, which is accurate from 8 on. Smaller values are shifted there by Γ(x + 1) = x Γ(x)."""
    small = minimum(x, 8)
    steps = math.prod((small + k for k in range(1, 8)), start=small)
    z = where(x < 8, x + 8, x)
    series = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + _polynomial(_STIRLING, 1 / z**2) / z
    return series - where(x < 8, log(steps), 0)


@operation
def lgamma(x: Any) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    x = to_tensor(x)
    wide = cast(x, "float64")
    value = _lgamma_of_positive(where(wide > 0, wide, 1 - wide))
    reflected = log(math.pi / abs(sin(math.pi * where(wide > 0, 0.5, wide - round(wide))))) - value
    return _like(where(abs(wide) == np.inf, np.inf, where(wide > 0, value, reflected)), x)


@operation
def gammainc(x1: Any, x2: Any) -> Tensor:
    """The regularized lower incomplete gamma function of order `x1`, which may be up to 1000, at `x2`."""
    order, place = promote(x1, x2)
    a, x = cast(order, "float64")[..., None], cast(place, "float64")[..., None]
    require(~(a > _GAMMAINC_LIMIT), a, f"gammainc takes orders of up to {_GAMMAINC_LIMIT}, but got {{value}}.")
    # The terms x ** n * exp(-x) / n!, for n = a, a + 1 and so on, peak where n is x. Far beyond `a` they sum to 1.
    inside = minimum(where(x == 0, 1, x), a + 12 * sqrt(a) + 40)
    n = a + floor(maximum(inside - a - _GAMMAINC_TERMS // 2, 0)) + constant(np.arange(_GAMMAINC_TERMS), "float64")
    terms = exp(n * log(inside) - inside - _lgamma_of_positive(n + 1))
    return _like(reduce("sum", where(x == 0, 0, terms), -1), order)


@operation
def i0(x: Any) -> Tensor:
    """The modified Bessel function of the first kind and of order 0."""
    x = to_tensor(x)
    # It is the mean of exp(x cos(t)) over half a turn, for which the midpoint rule converges very quickly.
    count = 128 if x.dtype == "float64" else 32
    angles = constant((np.arange(count) + 0.5) * np.pi / count, "float64")
    return _like(reduce("sum", exp(cast(x, "float64")[..., None] * cos(angles)), -1) / count, x)
