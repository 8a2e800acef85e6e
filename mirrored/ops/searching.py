"""Ops that find where values stand among others: quantiles, bins and membership."""

import math
from typing import Any

from mirrored.graph import indexing
from mirrored.graph.elementwise import promote, where
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import Axes, reduce, require
from mirrored.graph.shapes import axes_of, reshape, transpose
from mirrored.graph.tensor import Tensor
from mirrored.ops.arithmetic import ceil, floor, minimum, round
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, rounded_like, to_tensor
from mirrored.ops.creation import zeros
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import flip, moveaxis, ravel
from mirrored.ops.sorting import sort


@operation
def quantile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The `q`-quantiles along `axis`, for `q` from 0 to 1. The axes of `q` come first in the result.

    `method` says what to take between two values: "linear", "lower", "higher", "midpoint" or "nearest".
    """
    x, shares = to_tensor(x), cast(q, "float64")
    one_of("method", method, ["linear", "lower", "higher", "midpoint", "nearest"])
    require((shares >= 0) & (shares <= 1), shares, "A quantile must be from 0 to 1, but got {value}.")
    axes = axes_of(axis, x.ndim)
    others, count = [a for a in range(x.ndim) if a not in axes], math.prod(x.shape[a] for a in axes)
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keepdims or a not in axes]
    rows = sort(reshape(transpose(widen(x), [*others, *axes]), (*shape, count)))
    place = ravel(cast(shares * (count - 1), rows.dtype))
    below, above = (indexing.take(rows, whole(place), -1, checked=True) for whole in (floor, ceil))
    between = {
        "linear": where(below == above, below, below + (above - below) * (place - floor(place))),
        "lower": below,
        "higher": above,
        "midpoint": (below + above) / 2,
        "nearest": where(round(place) == floor(place), below, above),
    }[method]
    last = rows[..., -1:]  # NaN, if there is any
    return rounded_like(reshape(moveaxis(where(last != last, last, between), -1, 0), (*shares.shape, *shape)), x)


@operation
def percentile(x: Any, q: Any, axis: Axes = None, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return quantile(x, cast(q, "float64") / 100, axis, method, keepdims)


@operation
def median(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the two in the middle."""
    return quantile(x, 0.5, axis, "midpoint", keepdims)


@operation
def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    """The index at which each value could be inserted to keep the ascending vector `sorted_sequence` sorted.

    Among equal entries, `side="left"` gives the first such index and "right" the last.
    """
    table, x = promote(to_tensor(sorted_sequence), to_tensor(values))
    if table.ndim != 1:
        raise ValueError(f"searchsorted needs a sorted vector, but got shape {table.shape}.")
    is_left, found = one_of("side", side, ["left", "right"]) == "left", zeros(x.shape, "int32")
    for bit in reversed(range(len(table).bit_length())):  # a binary search, in which NaN is the greatest
        further = found + 2**bit
        entry = indexing.take(table, minimum(further, len(table)) - 1, checked=True)
        passed = (entry < x) | ((x != x) & (entry == entry)) if is_left else (entry <= x) | (x != x)
        found = where(passed & (further <= len(table)), further, found)
    return found


@operation
def digitize(x: Any, bins: Any) -> Tensor:
    """The index of the bin that each value falls in. `bins` holds the edges, in ascending or descending order."""
    edges = to_tensor(bins)
    rising = searchsorted(edges, x, "right")
    if len(edges) < 2:
        return rising
    return where(edges[0] <= edges[-1], rising, len(edges) - searchsorted(flip(edges), x, "right"))


@operation
def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`, or with `invert` whether it is not."""
    matches = reduce("sum", to_tensor(x1)[..., None] == ravel(x2), -1)
    return matches == 0 if invert else matches > 0
