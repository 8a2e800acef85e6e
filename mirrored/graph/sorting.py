"""Sorting along the last axis. With no kernel, a bitonic sorting network does it in about log(n)^2 / 2 rounds."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import broadcast, where
from mirrored.graph.indexing import gather, scatter_add, take
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.shapes import reshape
from mirrored.graph.tables import iota, table
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit


def sorting_order(x: Tensor, descending: bool = False, count: int | None = None) -> Tensor:
    """The indices that sort the last axis, or the first `count`. Ties keep their order, and NaN is the greatest."""
    return emit(ARGSORT, [x], descending=descending, count=x.shape[-1] if count is None else count)


def permute(x: Tensor, order: Tensor, inverse: bool = False) -> Tensor:
    """Reorder each row by its permutation in `order`. Unlike a `gather`, its gradient has nothing to sum."""
    return emit(PERMUTE, [x, order], inverse=inverse)


def pick(x: Tensor, order: Tensor) -> Tensor:
    """`take_along_axis` on the last axis, for indices that need no check."""
    return reshape(gather(_as_rows(x, 1), _as_rows(order)), order.shape)


def _as_rows(x: Tensor, *more: int) -> Tensor:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1], *more))


def _permute_by_lookup(x: Tensor, order: Tensor, inverse: bool) -> list[Tensor]:
    return [reshape(scatter_add(_as_rows(x, 1), _as_rows(order), x.shape[-1]), x.shape) if inverse else pick(x, order)]


def _evaluate(x: Array, descending: bool, count: int) -> Array:
    if not descending:
        return np.argsort(x, stable=True)[..., :count]
    backwards = np.argsort(x[..., ::-1], stable=True)  # so that ties are in order once this is reversed
    return x.shape[-1] - 1 - backwards[..., ::-1][..., :count]


def _rounds(size: int) -> Iterator[Tensor]:
    """For each round, the partner of each place. Of two partners, the earlier takes the lesser key."""

    def partners(flipped: int) -> Array:
        places = np.arange(size)
        return np.where(places ^ flipped < size, places ^ flipped, places)

    for level in range(1, max(size - 1, 0).bit_length() + 1):
        for flipped in (2**level - 1, *(2**bit for bit in reversed(range(level - 1)))):
            yield table((size,), "int32", partial(partners, flipped))


def _by_network(x: Tensor, descending: bool, count: int) -> list[Tensor]:
    size = x.shape[-1]
    places = iota((size,), "int32")
    keys, order = x, places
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
    return [broadcast(order % max(size, 1), x.shape)[..., :count]]


ARGSORT = Primitive(
    "argsort",
    Kind.KERNEL,
    infer=lambda x, descending, count: ((*x.shape[:-1], count), "int32"),
    evaluate=_evaluate,
    differentiable=False,
    axes=lambda x, y, **_: [[*range(x.ndim - 1), None]] * 2,
    decomposition=_by_network,
)
PERMUTE = Primitive(
    "permute",
    Kind.KERNEL,
    infer=lambda x, order, inverse: (x.shape, x.dtype),
    evaluate=lambda x, order, inverse: np.take_along_axis(x, np.argsort(order) if inverse else order, -1),
    gradient=lambda g, y, x, order, inverse: (permute(g, order, not inverse), None),
    axes=lambda x, order, y, inverse: [[*range(x.ndim - 1), None]] * 3,
    decomposition=_permute_by_lookup,
)
