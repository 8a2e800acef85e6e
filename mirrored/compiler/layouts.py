"""How a tensor of the whole batch is spread over the replicas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

from mirrored.graph.shapes import replaced
from mirrored.graph.tensor import Shape


@dataclass(frozen=True)
class Split:
    """Split along the batch. `axis` has the size outer x batch x inner, and each replica has its own rows."""

    axis: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class Partial:
    """Each replica holds one term, and the tensor is their reduction by `op`."""

    op: str = "sum"


@dataclass(frozen=True)
class Sharded:
    """Each replica has its own range of `axis`, which is not the batch."""

    axis: int
    parts: tuple[range, ...]


@dataclass(frozen=True)
class Own:
    """Each replica has a value of its own, such as the mean of its rows."""


Layout = Split | Partial | Sharded | Own | None  # None: every replica has all of it


def local_shape(shape: Shape, layout: Layout, replica: int, rows: int) -> Shape:
    """The shape of one replica's part, when it has `rows` rows of the batch."""
    if isinstance(layout, Sharded):
        return replaced(shape, layout.axis, len(layout.parts[replica]))
    return replaced(shape, layout.axis, layout.outer * rows * layout.inner) if isinstance(layout, Split) else shape


def reshaped_split(old: Shape, split: Split, new: Shape) -> Split | None:
    """Where the batch lies after a reshape, if it is still inside one axis."""
    before = math.prod(old[: split.axis]) * split.outer
    after = math.prod(old[split.axis + 1 :]) * split.inner
    for axis in range(len(new)):
        leading, trailing = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if leading and trailing and before % leading == 0 and after % trailing == 0:
            return Split(axis, before // leading, after // trailing)
    return None


def even_parts(total: int, count: int) -> tuple[range, ...]:
    """Consecutive ranges whose lengths differ by at most one. The last ones may be empty."""
    return _consecutive([total // count + (i < total % count) for i in range(count)])


def weighted_parts(total: int, weights: Sequence[float]) -> tuple[range, ...]:
    """Consecutive ranges whose lengths are each within one of its share. Any of them may be empty."""
    whole = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    by_remainder = sorted(range(len(exact)), key=lambda i: -(exact[i] % 1))
    rounded_up = by_remainder[: total - sum(map(int, exact))]
    return _consecutive([int(length) + (i in rounded_up) for i, length in enumerate(exact)])


def _consecutive(lengths: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(stop - n, stop) for n, stop in zip(lengths, accumulate(lengths), strict=True))
