"""Ops that make tensors. Inside a step, a filled tensor takes no memory until something needs it to."""

from typing import Any

import numpy as np

from mirrored.graph import dtypes, shapes
from mirrored.graph.elementwise import broadcast, where
from mirrored.graph.reductions import reduce
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor, constant
from mirrored.ops.core import cast, to_ints, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import diagonal, pad


def positions(size: int, axis: int, ndim: int) -> Tensor:
    """The indices 0 to `size` - 1, shaped to broadcast along `axis` of a tensor with `ndim` axes."""
    return table((size, *[1] * (ndim - 1 - shapes.axis_of(axis, ndim))), "int32", lambda: np.arange(size))


@operation
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` that is filled with `fill_value`. `dtype` defaults to float32."""
    return broadcast(cast(fill_value, dtype or "float32"), to_ints(shape))


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` that is filled with 0. `dtype` defaults to float32."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` that is filled with 1. `dtype` defaults to float32."""
    return full(shape, 1, dtype)


@operation
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """A tensor that is filled with `fill_value`, with the shape and by default the dtype of `x`."""
    x = to_tensor(x)
    return full(x.shape, fill_value, dtype or x.dtype)


@operation
def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros with the shape, and by default the dtype, of `x`."""
    return full_like(x, 0, dtype)


@operation
def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones with the shape, and by default the dtype, of `x`."""
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    """The numbers from `start` up to but excluding `stop`, `step` apart. `arange(n)` counts from 0.

    The bounds decide the shape, so they cannot depend on a step's data.
    """
    bounds = (0, start) if stop is None else (start, stop)
    values = np.arange(*[np.asarray(number).item() for number in (*bounds, 1 if step is None else step)])
    integers = "int32" if np.all(np.abs(values) < 2**31) else "int64"
    return cast(values, dtype or ("float32" if values.dtype.kind == "f" else integers))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, which is left out if `endpoint` is false.

    If the bounds are arrays, the numbers lie along `axis`. With `retstep`, it returns `(numbers, spacing)`.
    """
    values, step = np.linspace(np.asarray(start), np.asarray(stop), num, endpoint, retstep=True, axis=axis)
    result = cast(values, dtype or "float32")
    return (result, constant(step)) if retstep else result


def _diagonals(rows: int, columns: int | None) -> Tensor:
    """Which diagonal each cell of a matrix is on: 0 for the main one, and positive above it."""
    return positions(rows if columns is None else columns, 1, 2) - positions(rows, 0, 2)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """An `(N, M)` matrix with 1 on diagonal `k` and 0 elsewhere. `M` defaults to `N`."""
    return cast(_diagonals(N, M) == k, dtype or "float32")


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """An `(N, M)` matrix with 1 on and below diagonal `k`, and 0 above it. `M` defaults to `N`."""
    return cast(_diagonals(N, M) <= k, dtype or "float32")


@operation
def tril(x: Any, k: int = 0) -> Tensor:
    """The lower triangle of the last two axes: elements above diagonal `k` become 0."""
    x = to_tensor(x)
    return where(_diagonals(x.shape[-2], x.shape[-1]) <= k, x, zeros((), x.dtype))


@operation
def triu(x: Any, k: int = 0) -> Tensor:
    """The upper triangle of the last two axes: elements below diagonal `k` become 0."""
    x = to_tensor(x)
    return where(_diagonals(x.shape[-2], x.shape[-1]) >= k, x, zeros((), x.dtype))


@operation
def one_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Tensor:
    """One-hot vectors for the indices `x`, along a new `axis` of size `num_classes`. An invalid index gives zeros."""
    if sparse:
        raise ValueError("one_hot cannot give a sparse tensor. Leave sparse=False.")
    x = to_tensor(x)
    axis = shapes.axis_of(axis, x.ndim + 1)
    indices = shapes.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
    indices = cast(indices, "int32") if dtypes.is_float(x.dtype) else indices
    return cast(indices == positions(num_classes, axis, indices.ndim), dtype or "float32")


@operation
def multi_hot(
    inputs: Any, num_classes: int | None = None, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    """Turn `(batch, n)` indices into `(batch, num_classes)`, with 1 for each class that a row contains."""
    if num_classes is None:
        raise ValueError("multi_hot needs `num_classes`.")
    x = to_tensor(inputs)
    return reduce("max", one_hot(x, num_classes, axis, dtype, sparse), min(x.ndim - 1, 1))


@operation
def diag(x: Any, k: int = 0) -> Tensor:
    """A matrix with this vector on diagonal `k`, or that diagonal of this matrix."""
    x = to_tensor(x)
    if x.ndim != 1:
        return diagonal(x, k)
    padded = pad(x, (k, 0) if k > 0 else (0, -k))
    return where(_diagonals(len(padded), None) == k, padded, zeros((), x.dtype))


@operation
def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    """Coordinate grids from two or more vectors. "ij" keeps the axes in order, and "xy" swaps the first two."""
    if indexing not in ("xy", "ij") or len(x) < 2:
        raise ValueError(f"meshgrid needs two or more vectors and 'xy' or 'ij', not {len(x)} and {indexing!r}.")
    axes = [1, 0, *range(2, len(x))] if indexing == "xy" else range(len(x))
    lines = [
        shapes.reshape(to_tensor(line), [-1 if a == axis else 1 for a in range(len(x))])
        for line, axis in zip(x, axes, strict=True)
    ]
    grid = np.broadcast_shapes(*(line.shape for line in lines))
    return [broadcast(line, grid) for line in lines]
