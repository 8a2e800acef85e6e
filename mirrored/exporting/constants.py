"""Constants of a trace that depend on the sizes of the inputs, such as a count or the positions along an axis."""

from collections.abc import Sequence

import numpy as np

from mirrored.exporting import formulas
from mirrored.exporting.builder import Builder, NoFormulaError, numpy_type
from mirrored.exporting.formulas import is_constant
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor

_FEW = 8  # a constant with up to this many elements, such as a shape, gets a formula for each


def fixed_value(b: Builder, x: Tensor) -> Array | None:
    """The tensor's value, if it is known and the same at all sizes."""
    twins = [twin.data for twin in b.twins[x]]
    is_same = all(y is not None and y.shape == x.shape and y.tobytes() == twins[0].tobytes() for y in twins[1:])
    return x.data if is_same else None


def varying(b: Builder, x: Tensor) -> str:
    """Nodes that compute a constant that differs between the samples."""
    arrays = [twin.data.astype(numpy_type(x.dtype)) for twin in b.twins[x]]
    shape, wide = b.series(x), "float64" if dtypes.is_float(x.dtype) else "int64"
    if all(map(is_constant, shape)) and x.size <= _FEW:
        flat = b.joined([_number(b, [array.flat[at] for array in arrays], wide) for at in range(x.size)], wide)
        value = b.add("Reshape", flat, b.constant(x.shape))
    elif all((array == array.flat[0]).all() for array in arrays):
        value = b.add("Expand", _number(b, [array.flat[0] for array in arrays], wide), b.vector(shape))
    else:
        value = b.add("Reshape", _progression(b, [array.ravel() for array in arrays], wide), b.vector(shape))
    return b.cast(value, wide, x.dtype)


def _number(b: Builder, values: Sequence[float], dtype: str) -> str:
    """A vector of one int64 or float64."""
    if is_constant(values):
        return b.constant(values[:1], dtype)
    if dtype == "int64":
        return b.size(map(int, values))
    if (power := formulas.fit_real(list(map(float, values)), b.known_sizes)) is None:
        raise NoFormulaError("a number")
    base = b.cast(b.evaluate(power.base), "int64", dtype)
    raised = base if power.exponent == 1 else b.add("Pow", base, b.constant(power.exponent, dtype))
    return raised if power.factor == 1 else b.add("Mul", raised, b.constant(power.factor, dtype))


def _progression(b: Builder, rows: Sequence[Array], dtype: str) -> str:
    """Evenly spaced values, as `arange` and `linspace` give."""
    wide = [row.astype(dtype) for row in rows]
    steps = [(row[-1] - row[0]) / (len(row) - 1) if len(row) > 1 else None for row in wide]
    for row, step in zip(wide, steps, strict=True):
        if step is not None and np.abs(row - row[0] - step * np.arange(len(row))).max() > _slack(row):
            raise NoFormulaError("a table")
    known = [step for step in steps if step is not None]
    length = b.add("Squeeze", b.size(map(len, rows)))
    counting = b.cast(b.add("Range", b.constant(0), length, b.constant(1)), "int64", dtype)
    if np.allclose(known, known[-1], rtol=1e-6, atol=0):
        scaled = counting if known[-1] == 1 else b.add("Mul", counting, b.constant(known[-1], dtype))
    elif dtype == "float64":  # the step varies, as in `linspace`, so fit the endpoints
        last = b.add("Max", b.cast(b.size(len(row) - 1 for row in rows), "int64", dtype), b.constant(1, dtype))
        spans = [row[-1] - row[0] for row in wide]
        spans = [max(spans, key=abs)] * len(spans) if is_constant([span for span in spans if span]) else spans
        scaled = b.add("Mul", b.add("Div", counting, last), _number(b, spans, dtype))
    else:
        raise NoFormulaError("a table")
    starts = [row[0] for row in wide]
    return b.add("Add", scaled, _number(b, starts, dtype)) if any(starts) else scaled


def _slack(row: Array) -> float:
    """The tolerance for values that were rounded to float32."""
    return 3e-7 * float(np.abs(row).max()) if row.dtype.kind == "f" else 0
