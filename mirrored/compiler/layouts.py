"""How a tensor of the whole batch is spread over the replicas."""

from dataclasses import dataclass
from itertools import accumulate

from mirrored.graph.shapes import replaced
from mirrored.graph.tensor import Shape


@dataclass(frozen=True)
class Split:
    """`axis` is outer x batch x inner, and each replica has its own rows of the batch."""

    axis: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class Partial:
    """The tensor is this reduction of what the replicas have."""

    op: str = "sum"


Layout = Split | Partial | None  # None: every replica has all of it


def local_shape(shape: Shape, layout: Layout, rows: int) -> Shape:
    return replaced(shape, layout.axis, layout.outer * rows * layout.inner) if isinstance(layout, Split) else shape


def even_parts(total: int, count: int) -> tuple[range, ...]:
    """Consecutive ranges whose lengths differ by at most one. The last ones may be empty."""
    lengths = [total // count + (i < total % count) for i in range(count)]
    return tuple(range(stop - n, stop) for n, stop in zip(lengths, accumulate(lengths), strict=True))
