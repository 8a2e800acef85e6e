"""Finding the formula behind a number that differs from one sample size to the next.

A series holds the number's value in each sample. Formulas are built from `sizes`: the series of sizes that the
exported model can read as it runs, the likeliest first. The search tries the simplest forms first.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

Series = tuple[int, ...]

_NEAREST = 16  # sizes that are tried in combination
_DIVISORS = (*range(1, 65), 128, 256, 512, 1024)


class Apply(NamedTuple):
    """An ONNX operator on two integers."""

    op_type: str
    left: "Formula"
    right: "Formula"


Formula = int | Series | Apply


def is_constant(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)


def fit(values: Series, sizes: Sequence[Series]) -> Formula | None:
    if is_constant(values):
        return values[0]
    if values in sizes:
        return values
    return next(_candidates(values, sizes), None)


def _candidates(values: Series, sizes: Sequence[Series]) -> Iterator[Formula]:
    for size in sizes:
        yield from _lines(values, size, size, (1,))
    for size in sizes[: 2 * _NEAREST]:
        divides = max(size) > 1 and all(n > 0 and value % n == 0 for value, n in zip(values, size, strict=True))
        if divides and (rest := fit(tuple(v // n for v, n in zip(values, size, strict=True)), sizes)) is not None:
            yield Apply("Mul", size, rest)
    for size in sizes:
        yield from _lines(values, size, size, _DIVISORS)
        yield from _clamps(values, size)
    for a, b in combinations(sizes[:_NEAREST], 2):
        yield from _pairings(values, a, b)
    if (factor := math.gcd(*values)) > 1 and (rest := fit(tuple(v // factor for v in values), sizes)) is not None:
        yield Apply("Mul", rest, factor)
    for size in sizes:
        yield from _remainders(values, size)


def _lines(values: Series, base: Series, formula: Formula, divisors: Sequence[int]) -> Iterator[Formula]:
    """(slope * base + offset) // divisor"""
    (low, first), (high, last) = (end(zip(base, values, strict=True)) for end in (min, max))
    for divisor in divisors if high > low else ():
        slope = round((last - first) * divisor / (high - low))
        gaps = [value * divisor - slope * n for value, n in zip(values, base, strict=True)]
        offsets = range(max(gaps), min(gaps) + divisor)
        if slope and offsets and (divisor == 1 or min(values) >= 0):  # ONNX divides towards zero
            offset = next((n for n in (0, divisor - 1) if n in offsets), offsets[0])
            yield _simplified("Div", _simplified("Add", _simplified("Mul", formula, slope), offset), divisor)


def _clamps(values: Series, size: Series) -> Iterator[Formula]:
    """A size plus an offset, within one bound: what slicing gives."""
    for op_type, bound, clamp in (("Min", max(values), min), ("Max", min(values), max)):
        offsets = [value - n for value, n in zip(values, size, strict=True) if value != bound]
        is_sure = len(set(values)) > 2 or offsets[0] == 0
        if is_sure and all(value == clamp(n + offsets[0], bound) for value, n in zip(values, size, strict=True)):
            yield Apply(op_type, _simplified("Add", size, offsets[0]), bound)


def _pairings(values: Series, a: Series, b: Series) -> Iterator[Formula]:
    for op_type, combine in (("Add", int.__add__), ("Sub", int.__sub__), ("Min", min), ("Max", max)):
        yield from _lines(values, tuple(map(combine, a, b)), Apply(op_type, a, b), (1, 2))


def _remainders(values: Series, size: Series) -> Iterator[Formula]:
    """(offset ± size) % divisor, as in padding up to a multiple."""
    for divisor, sign in ((d, s) for d in _DIVISORS if d > max(values) and min(values) >= 0 for s in (1, -1)):
        offsets = {(value - sign * n) % divisor for value, n in zip(values, size, strict=True)}
        if len(offsets) == 1:
            yield Apply("Mod", _simplified("Add", _simplified("Mul", size, sign), offsets.pop()), divisor)


def _simplified(op_type: str, formula: Formula, number: int) -> Formula:
    return formula if number == (op_type != "Add") else Apply(op_type, formula, number)


def period(formula: Formula) -> int:
    """The largest divisor in a formula."""
    if not isinstance(formula, Apply):
        return 1
    own = formula.right if formula.op_type in ("Div", "Mod") and isinstance(formula.right, int) else 1
    return max(own, period(formula.left), period(formula.right))


class Power(NamedTuple):
    """factor * base ** exponent"""

    factor: float
    base: Formula
    exponent: float


def fit_real(values: Sequence[float], sizes: Sequence[Series]) -> Power | None:
    """Fit a power of the sizes, such as 1 / n or n ** -0.5, to floats that were rounded to float32."""
    for exponent in (1, -1, 0.5, -0.5) if all(map(math.isfinite, values)) else ():
        if exponent != 1 and min(values) <= 0:
            continue
        bases = [value ** (1 / exponent) for value in values]
        for factor in (1, 2) if exponent == 1 else (1,):
            whole = tuple(round(base * factor) for base in bases)
            if _proportion(bases, whole, 1 / factor) and (formula := fit(whole, sizes)) is not None:
                return Power(1 / factor, formula, exponent)
        for chosen in (c for n in range(1, 5) for c in combinations_with_replacement(sizes[: _NEAREST // 2], n)):
            product = [math.prod(each) for each in zip(*chosen, strict=True)]
            if min(product) > 0 and _proportion(bases, product, ratio := bases[0] / product[0]):
                formula = chosen[0]
                for size in chosen[1:]:
                    formula = Apply("Mul", formula, size)
                return Power(ratio**exponent, formula, exponent)
    return None


def _proportion(values: Sequence[float], others: Sequence[int], ratio: float) -> bool:
    return all(math.isclose(value, other * ratio, rel_tol=1e-6) for value, other in zip(values, others, strict=True))
