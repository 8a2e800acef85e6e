"""What each primitive means, in NumPy. Eager calls and the CPU back end both use these rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrored.graph import dtypes, evaluate_windows
from mirrored.graph.select import select
from mirrored.graph.tensor import Array

# Abramowitz and Stegun's formula 7.1.26, highest power first: within 1.5e-7 of erf.
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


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


_NUMPY_NAMES = (
    "abs add arctan2 ceil cos divide equal exp expm1 floor floor_divide greater greater_equal isfinite less "
    "less_equal log log1p logical_and logical_not logical_or maximum minimum mod multiply negative not_equal "
    "power sign sin sqrt subtract tanh"
)
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    "cast": lambda x: x,
    "broadcast": lambda x, shape=None: x if shape is None else np.broadcast_to(x, shape),
    "where": select,
    "round": np.rint,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "uniform": _uniform,
}

# Each reduction, and the elementwise primitive that joins two of its results.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _reduction(op: str) -> Callable[..., Array]:
    def reduce(x: Array, axes: tuple[int, ...]) -> Array:
        # Down a column NumPy adds one value at a time, which in float32 drifts with the row count.
        dtype = np.float64 if op == "sum" and x.dtype == np.float32 else x.dtype
        initial = dtypes.reduction_identity(op, x.dtype.name)
        return getattr(np, REDUCTIONS[op]).reduce(x, axes, dtype, keepdims=True, initial=initial)

    return reduce


def slices(ranges: Sequence[range | None]) -> tuple[slice, ...]:
    """The index that picks a range along each axis, or all of it for None."""
    return tuple(slice(None) if r is None else slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)


def _pad(x: Array, places: Sequence[tuple[range, int] | None], value: float) -> Array:
    shape = [size if place is None else place[1] for size, place in zip(x.shape, places, strict=True)]
    result = np.full(shape, value, x.dtype)
    result[slices([place and place[0] for place in places])] = x
    return result


def matmul(
    a: Array, b: Array, bias: Array | None = None, *, flip: Sequence[bool], relu: bool = False, out: Array | None = None
) -> Array:
    product = np.matmul(a.mT if flip[0] else a, b.mT if flip[1] else b, out=out)
    if bias is not None:
        product += bias.reshape(-1)
    return np.maximum(product, 0, out=product) if relu else product


def _gather(table: Array, indices: Array) -> Array:
    return table[np.arange(len(table))[:, None], np.clip(indices, 0, table.shape[1] - 1)]


def _scatter_add(rows: Array, indices: Array, size: int) -> Array:
    table = np.zeros((len(rows), size, rows.shape[2]), rows.dtype)
    np.add.at(table, (np.arange(len(rows))[:, None], np.clip(indices, 0, size - 1)), rows)
    return table


RULES: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **{op: _reduction(op) for op in REDUCTIONS},
    **evaluate_windows.RULES,
    "stop_gradient": lambda x: x,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, order: x.transpose(order),
    "slice": lambda x, ranges: x[slices(ranges)],
    "pad": _pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "matmul": matmul,
    "all_finite": lambda *arrays: all(np.isfinite(array).all() for array in arrays),
}


def widen(array: Array) -> Array:
    """NumPy's half-precision arithmetic is slow and its sums stall, so rules never see halves."""
    return array.astype(np.float32) if array.itemsize == 2 and array.dtype.kind not in "iu" else array


def run(op: str, arrays: Sequence[Array], result_dtypes: Sequence[str], attrs: dict[str, Any]) -> list[Array]:
    with np.errstate(all="ignore"):
        results = RULES[op](*map(widen, arrays), **attrs)
        pairs = zip(results if isinstance(results, tuple) else [results], result_dtypes, strict=True)
        return [np.asarray(result).astype(dtypes.to_numpy(dtype), copy=False) for result, dtype in pairs]
