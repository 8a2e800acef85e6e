"""Sorting, and the greatest values."""

import operator
from typing import Any

from mirrored.graph.indexing import take_along_axis
from mirrored.graph.reductions import reduce
from mirrored.graph.sorting import permute, pick, sorting_order
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import expand_dims, reshape, swapaxes


@operation
def argsort(x: Any, axis: int | None = -1) -> Tensor:
    """The indices that sort `x` in ascending order along `axis`. None flattens it first."""
    if axis is None:
        return sorting_order(reshape(x, -1))
    return swapaxes(sorting_order(swapaxes(x, axis, -1)), axis, -1)


@operation
def sort(x: Any, axis: int | None = -1) -> Tensor:
    """`x` in ascending order along `axis`. None flattens it first."""
    rows = reshape(x, -1) if axis is None else swapaxes(x, axis, -1)
    return swapaxes(permute(rows, sorting_order(rows)), axis or 0, -1)


@operation
def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest values along the last axis, and their indices. They are always sorted, and the sort is stable."""
    x = to_tensor(x)
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise ValueError(f"top_k cannot take k={k} values from the last axis of shape {x.shape}.")
    indices = sorting_order(x, descending=True, count=operator.index(k))
    return pick(x, indices), indices


@operation
def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    """Whether fewer than `k` classes score higher than the target does."""
    scores = to_tensor(predictions)
    own = take_along_axis(scores, expand_dims(cast(targets, "int64"), -1), -1)
    return (reduce("sum", scores > own, -1) < k) & (own == own)[..., 0]
