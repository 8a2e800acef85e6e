"""Scatter and segment reductions. Values with the same index are combined in a fixed order, so results repeat."""

import math
from collections.abc import Sequence
from typing import Any

from mirrored.graph import dtypes, indexing
from mirrored.graph.elementwise import apply, broadcast, where
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.reductions import require
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor
from mirrored.ops.arithmetic import maximum
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, to_ints, to_tensor
from mirrored.ops.creation import arange, ones, zeros
from mirrored.ops.dispatch import operation
from mirrored.ops.searching import searchsorted
from mirrored.ops.shapes import roll
from mirrored.ops.sorting import argsort
from mirrored.ops.updates import segment_sum

_REDUCTIONS = {"add": "sum", "max": "max", "min": "min", "mul": "prod"}


def _per_row(flags: Tensor, rows: Tensor) -> Tensor:
    return reshape(flags, (len(flags), *[1] * (rows.ndim - 1)))


def _segment_reduce(op: str, data: Any, segment_ids: Any, count: int | None) -> Tensor:
    """Sort the rows by segment, run the reduction along each segment, and take each segment's last row."""
    x, ids = to_tensor(data), cast(segment_ids, "int64")
    if not x.ndim or ids.shape != x.shape[:1] or count is None:
        raise ValueError(
            f"segment_{op} needs `num_segments` and an id for each row of {x.shape}, "
            f"but got {count} and ids of shape {ids.shape}."
        )
    identity = cast(dtypes.reduction_identity(op, x.dtype), x.dtype)
    if not len(x):
        return broadcast(identity, (count, *x.shape[1:]))
    order = argsort(ids)
    ids, rows = (indexing.take(each, order, checked=True) for each in (ids, x))
    for reach in (2**bit for bit in range((len(x) - 1).bit_length())):
        together = (roll(ids, reach, 0) == ids) & (arange(len(x)) >= reach)
        rows = apply(PRIMITIVES[op].joined_by, rows, where(_per_row(together, x), roll(rows, reach, 0), identity))
    last = maximum(searchsorted(ids, arange(count), "right") - 1, 0)
    is_present = indexing.take(ids, last, checked=True) == arange(count)
    return where(_per_row(is_present, x), indexing.take(rows, last, checked=True), identity)


@operation
def segment_max(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """Like `segment_sum`, but takes the maximum. An empty segment gives the dtype's lowest value."""
    return _segment_reduce("max", data, segment_ids, num_segments)


@operation
def segment_min(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """Like `segment_sum`, but takes the minimum. An empty segment gives the dtype's highest value."""
    return _segment_reduce("min", data, segment_ids, num_segments)


@operation
def segment_prod(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """Like `segment_sum`, but takes the product."""
    return _segment_reduce("prod", data, segment_ids, num_segments)


@operation
def scatter(indices: Any, values: Any, shape: Sequence[int]) -> Tensor:
    """Zeros of `shape`, with `values` added at `indices`, whose last axis holds coordinates."""
    return scatter_update(zeros(to_ints(shape), to_tensor(values).dtype), indices, values, "add")


@operation
def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    """A copy of `inputs` with `updates` at `indices`, whose last axis holds the coordinates of an element or slice.

    `reduction` combines them with the old values: "add", "max", "min" or "mul". With None, the last update wins.
    """
    x, places = to_tensor(inputs), to_tensor(indices)
    one_of("reduction", reduction, [None, *_REDUCTIONS])
    if not places.ndim or not 0 < places.shape[-1] <= x.ndim:
        raise ValueError(f"Indices of shape {places.shape} do not end in coordinates for shape {x.shape}.")
    outer, inner = x.shape[: places.shape[-1]], x.shape[places.shape[-1] :]
    ids = to_tensor(0)
    for axis, size in enumerate(outer):
        ids = ids * size + indexing.checked_indices(places[..., axis], size)
    rows = reshape(broadcast(cast(updates, x.dtype), ids.shape + inner), (ids.size, *inner))
    return reshape(_updated(reshape(x, (math.prod(outer), *inner)), reshape(ids, [ids.size]), rows, reduction), x.shape)


def _updated(table: Tensor, ids: Tensor, rows: Tensor, reduction: str | None) -> Tensor:
    if not len(ids):
        return table
    if reduction is None:
        last = segment_max(arange(len(ids)), ids, len(table))
        return where(_per_row(last >= 0, table), indexing.take(rows, maximum(last, 0), checked=True), table)
    op = _REDUCTIONS[reduction]
    rows = cast(rows, dtypes.accumulator(rows.dtype))
    joined = segment_sum(rows, ids, len(table)) if op == "sum" else _segment_reduce(op, rows, ids, len(table))
    return cast(apply(PRIMITIVES[op].joined_by, table, joined), table.dtype)


@operation
def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    """Count each non-negative integer in a vector or in each row of a matrix, or sum its `weights`.

    In a compiled step the result has exactly `minlength` bins, and a value beyond them raises.
    """
    ids = to_tensor(x)
    if sparse or ids.ndim not in (1, 2) or dtypes.is_float(ids.dtype):
        raise ValueError(f"bincount takes a dense vector or matrix of integers, but got {ids.dtype} {ids.shape}.")
    bins = int(minlength) if ids.data is None else max(int(minlength), int(ids.data.max(initial=0)) + bool(ids.size))
    message = f"bincount has {bins} bins, but got {{value}}. In a step, `minlength` must exceed every value."
    require((ids >= 0) & (ids < bins), ids, message)
    amounts = ones(ids.shape, "int32") if weights is None else broadcast(to_tensor(weights), ids.shape)
    shape = (math.prod(ids.shape[:-1]), ids.shape[-1])
    amounts = cast(amounts, amounts.dtype if dtypes.is_float(amounts.dtype) else dtypes.accumulator(amounts.dtype))
    counts = indexing.scatter_add(reshape(amounts, (*shape, 1)), reshape(cast(ids, "int32"), shape), bins)
    return reshape(counts, (*ids.shape[:-1], bins))
