"""Factoring an attention mask into a causal mask, and masks for the queries and for the keys.

The parts take memory that is linear in the length, and a kernel skips the blocks that a causal mask hides.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.shapes import RESHAPE, reshape
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace

# For each comparison of a query's number with a key's: whether the query comes first, and which side takes a tie.
_COMPARISONS: dict[str, tuple[bool, Literal["left", "right"]]] = {
    "greater_equal": (True, "right"),
    "greater": (True, "left"),
    "less_equal": (False, "right"),
    "less": (False, "left"),
}


class _Part(NamedTuple):
    """One factor of a mask: true where `x` exceeds `threshold`. `axes` places its axes among those of the mask."""

    x: Tensor
    threshold: float
    axes: Sequence[int]

    @property
    def shape(self) -> list[int]:
        sizes = {axis: size for axis, size in zip(self.axes, self.x.shape, strict=True) if size != 1}
        return [sizes.get(axis, 1) for axis in range(4)]

    def as_mask(self) -> Tensor:
        return reshape(self.x if self.x.dtype == "bool" else self.x > self.threshold, self.shape)

    def behind(self, x: Tensor, threshold: float | None = None) -> "_Part":
        """The part for `x`, an operand that broadcasts to this one."""
        return _Part(x, self.threshold if threshold is None else threshold, self.axes[len(self.axes) - x.ndim :])


def separated(mask: Tensor, queries: int, keys: int) -> tuple[tuple[Tensor, ...], bool]:
    """Factor a boolean mask into 4-D masks whose logical and it is. Returns them, and whether it is also causal."""
    trace = current_trace()
    if trace is None or not trace.recognizes or mask.ndim != 4:
        return (mask,), False
    parts = list(
        {(id(part.x), part.threshold, *part.shape): part for part in _parts(_Part(mask, 0, range(4)))}.values()
    )
    others = [part for part in parts if part.shape != [1, 1, queries, keys] or not _is_causal(part)]
    return tuple(part.as_mask() for part in others), len(others) < len(parts)


def _parts(part: _Part) -> Iterator[_Part]:
    """Follow a mask back through its broadcasts, casts and conjunctions, and yield its factors."""
    node = part.x.node
    if node is None:
        yield part
        return
    first = node.inputs[0]
    if node.op is BROADCAST or node.op.name in ("logical_and", "minimum"):
        for x in node.inputs:
            yield from _parts(part.behind(x))
    elif node.op is CAST and 0 <= part.threshold < 1 and _is_zero_or_one(first):
        yield from _parts(part.behind(first, 0))
    elif (
        node.op.name == "greater"
        and first.dtype != "bool"
        and node.inputs[1].data is not None
        and node.inputs[1].size == 1
    ):
        yield from _parts(part.behind(first, node.inputs[1].item()))
    elif node.op is RESHAPE and [n for n in first.shape if n != 1] == [n for n in part.x.shape if n != 1]:
        long = (axis for axis, size in zip(part.axes, part.x.shape, strict=True) if size != 1)
        yield from _parts(_Part(first, part.threshold, [-1 if size == 1 else next(long) for size in first.shape]))
    else:
        yield part


def _is_zero_or_one(x: Tensor) -> bool:
    if x.dtype == "bool" or x.node is None:
        return x.dtype == "bool"
    return x.node.op.name in ("broadcast", "cast", "minimum", "reshape") and all(map(_is_zero_or_one, x.node.inputs))


def _is_causal(part: _Part) -> bool:
    _, _, queries, keys = part.shape
    if part.x.data is not None:
        return np.array_equal(part.x.data.reshape(queries, keys) > part.threshold, np.tri(queries, keys, dtype=bool))
    if part.x.node is None or part.x.node.op.name not in _COMPARISONS:
        return False
    query_first, side = _COMPARISONS[part.x.node.op.name]
    operands = [part.behind(_unbroadcast(x)) for x in part.x.node.inputs]
    rows, columns = operands if query_first else operands[::-1]
    if (
        rows.x.data is None
        or columns.x.data is None
        or (rows.shape, columns.shape) != ([1, 1, queries, 1], [1, 1, 1, keys])
    ):
        return False
    numbers = columns.x.data.ravel()
    seen = np.searchsorted(numbers, rows.x.data.ravel(), side)
    return bool(np.all(numbers[1:] > numbers[:-1]) and np.array_equal(seen, np.minimum(np.arange(queries) + 1, keys)))


def _unbroadcast(x: Tensor) -> Tensor:
    return x.node.inputs[0] if x.node and x.node.op is BROADCAST else x
