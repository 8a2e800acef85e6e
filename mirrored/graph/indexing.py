"""Picking elements by index, and NumPy's indexing in terms of that."""

import math
import operator
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import broadcast, cast, joint_shape, where
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.reductions import require
from mirrored.graph.shapes import axis_of, replaced, reshape, slice_, transpose
from mirrored.graph.tensor import Array, Tensor, as_tensor
from mirrored.graph.trace import emit


def gather(table: Tensor, indices: Tensor) -> Tensor:
    """result[b, m] = table[b, indices[b, m]], for a 3-D table and int32 indices of shape (B or 1, M).

    An index out of range is clipped: callers check first, with `require`.
    """
    return emit(GATHER, [table, indices])


def scatter_add(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    """The transpose of `gather`: a table of `size` rows, each the sum of the `rows` that name it."""
    return cast(emit(SCATTER_ADD, [rows, indices], size=size), rows.dtype)


def _evaluate_scatter_add(rows: Array, indices: Array, size: int) -> Array:
    table = np.zeros((len(rows), size, rows.shape[2]), rows.dtype)
    np.add.at(table, (np.arange(len(rows))[:, None], np.clip(indices, 0, size - 1)), rows)
    return table


GATHER = Primitive(
    "gather",
    Kind.KERNEL,
    infer=lambda table, indices: (replaced(table.shape, 1, indices.shape[1]), table.dtype),
    evaluate=lambda table, indices: table[np.arange(len(table))[:, None], np.clip(indices, 0, table.shape[1] - 1)],
    gradient=lambda g, y, table, indices: (scatter_add(g, indices, table.shape[1]), None),
    axes="b-d bm bmd",
    takes_huge_tensors=True,
)
SCATTER_ADD = Primitive(
    "scatter_add",
    Kind.KERNEL,
    infer=lambda rows, indices, size: (replaced(rows.shape, 1, size), dtypes.accumulator(rows.dtype)),
    evaluate=_evaluate_scatter_add,
    gradient=lambda g, y, rows, indices, size: (gather(cast(g, rows.dtype), indices), None),
    axes="bmd bm b-d",
)


def checked_indices(indices: Tensor, size: int) -> Tensor:
    """Checked int32 indices, with negative ones counted from the end."""
    if dtypes.is_float(indices.dtype) or indices.dtype == "bool":
        raise TypeError(
            f"Indices must be integers, but got {indices.dtype}. Cast them, or to select by a mask use "
            "`ops.where`: a compiled step cannot have a shape that depends on its data."
        )
    require((indices >= -size) & (indices < size), indices, f"Index {{value}} is out of range for size {size}.")
    indices = cast(indices, "int32")
    return where(indices < 0, indices + size, indices)


def take(x: Tensor, indices: Tensor, axis: int = 0, checked: bool = False) -> Tensor:
    """As `numpy.take`. With `checked`, the caller vouches that 0 <= indices < size."""
    axis = axis_of(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    positions = cast(indices, "int32") if checked else checked_indices(indices, size)
    rows = gather(reshape(x, (math.prod(before), size, math.prod(after))), reshape(positions, (1, indices.size)))
    return reshape(rows, (*before, *indices.shape, *after))


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if x.ndim != indices.ndim:
        raise ValueError(f"take_along_axis needs equal ranks, but got shapes {x.shape} and {indices.shape}.")
    axis = axis_of(axis, x.ndim)
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    x, indices = transpose(x, order), transpose(checked_indices(indices, x.shape[axis]), order)
    others = np.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    table = reshape(broadcast(x, (*others, x.shape[-1])), (math.prod(others), x.shape[-1], 1))
    positions = reshape(broadcast(indices, (*others, indices.shape[-1])), (len(table), indices.shape[-1]))
    return transpose(reshape(gather(table, positions), (*others, indices.shape[-1])), np.argsort(order).tolist())


def get_item(x: Any, key: Any) -> Tensor:
    """`x[key]`, with integers, slices, None, `...` and integer tensors."""
    x = as_tensor(x)
    items = _spell_out(key, x)
    fancy = any(isinstance(item, Tensor) for item in items)
    sizes, ranges, shape, lookups = iter(x.shape), [], [], {}
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            ranges.append(range(*item.indices(next(sizes))))
            shape.append(len(ranges[-1]))
        elif fancy:
            lookups[len(shape)] = as_tensor(item)
            ranges.append(range(next(sizes)))
            shape.append(len(ranges[-1]))
        else:
            ranges.append(_single(item, next(sizes)))
    result = reshape(slice_(x, ranges), shape)
    return _look_up(result, lookups) if lookups else result


def _spell_out(key: Any, x: Tensor) -> list[Any]:
    """One item for each axis of `x`, with any Nones between them."""
    items = [
        item if item is None or item is ... or isinstance(item, int | np.integer | slice) else as_tensor(item)
        for item in (key if isinstance(key, tuple) else [key])
    ]
    dots = [i for i, item in enumerate(items) if item is ...]
    missing = x.ndim - sum(item is not None for item in items) + len(dots)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {x.shape}.")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _single(index: int, size: int) -> range:
    if not -size <= index < size:
        raise IndexError(f"Index {index} is out of range for an axis of size {size}.")
    start = operator.index(index) % size
    return range(start, start + 1)


def _look_up(x: Tensor, lookups: dict[int, Tensor]) -> Tensor:
    """Index several axes at once by merging them. As in NumPy, axes that are not adjacent go first."""
    axes = list(lookups)
    joint_shape("Indexing", list(lookups.values()))
    flat = as_tensor(0)
    for axis, indices in lookups.items():
        flat = flat * x.shape[axis] + checked_indices(indices, x.shape[axis])
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others = [axis for axis in range(x.ndim) if axis not in lookups]
    x = transpose(x, [*others[:start], *axes, *others[start:]])
    stop = start + len(axes)
    merged = reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))
    return take(merged, flat, start, checked=True)
