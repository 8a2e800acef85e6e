"""Sorting, by a bitonic network: about log(n)^2 / 2 rounds of comparisons whose partners are fixed."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.custom import stop_gradient
from mirrored.graph.elementwise import broadcast, where
from mirrored.graph.indexing import gather, take, take_along_axis
from mirrored.graph.reductions import reduce
from mirrored.graph.tables import table
from mirrored.graph.tensor import Array, Tensor
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import expand_dims, reshape, swapaxes


def _rounds(size: int) -> Iterator[Tensor]:
    """For each round, the partner of each place. Of two partners, the earlier takes the lesser key."""

    def partners(flipped: int) -> Array:
        places = np.arange(size)
        return np.where(places ^ flipped < size, places ^ flipped, places)

    for level in range(1, max(size - 1, 0).bit_length() + 1):
        for flipped in (2**level - 1, *(2**bit for bit in reversed(range(level - 1)))):
            yield table((size,), "int32", partial(partners, flipped))


def _order(x: Tensor, descending: bool = False) -> Tensor:
    """The indices that sort the last axis. Ties keep their order, and NaN is the greatest."""
    size = x.shape[-1]
    places = table((size,), "int32", lambda: np.arange(size))
    keys, order = stop_gradient(x), places
    if dtypes.is_float(x.dtype):  # NaN ties with infinity, and an index moved out of range settles the tie
        keys, order = (
            where(keys != keys, np.inf, keys),
            where(keys != keys, order + (-size if descending else size), order),
        )
    for partners in _rounds(size):
        rivals, theirs = (take(values, partners, -1, checked=True) for values in (keys, order))
        ahead = (rivals > keys if descending else rivals < keys) | ((rivals == keys) & (theirs < order))
        swap = ahead == (partners > places)
        keys, order = where(swap, rivals, keys), where(swap, theirs, order)
    return broadcast(order % max(size, 1), x.shape)


def _picked(x: Tensor, order: Tensor) -> Tensor:
    """`take_along_axis` on the last axis, for indices that need no check."""
    rows = math.prod(x.shape[:-1])
    return reshape(gather(reshape(x, (rows, x.shape[-1], 1)), reshape(order, (rows, order.shape[-1]))), order.shape)


@operation
def argsort(x: Any, axis: int | None = -1) -> Tensor:
    if axis is None:
        return _order(reshape(x, -1))
    return swapaxes(_order(swapaxes(x, axis, -1)), axis, -1)


@operation
def sort(x: Any, axis: int | None = -1) -> Tensor:
    rows = reshape(x, -1) if axis is None else swapaxes(x, axis, -1)
    return swapaxes(_picked(rows, _order(rows)), axis or 0, -1)


@operation
def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest values along the last axis, and their indices: always greatest first, and stable."""
    x = to_tensor(x)
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise ValueError(f"top_k cannot take k={k} values from the last axis of shape {x.shape}.")
    indices = _order(x, descending=True)[..., :k]
    return _picked(x, indices), indices


@operation
def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    """Whether fewer than `k` classes score higher than the target does."""
    scores = to_tensor(predictions)
    own = take_along_axis(scores, expand_dims(cast(targets, "int64"), -1), -1)
    return (reduce("sum", scores > own, -1) < k) & (own == own)[..., 0]
