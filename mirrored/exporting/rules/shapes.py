"""Primitives that move elements. Their attributes are sizes, which may need formulas."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from mirrored.exporting.builder import Builder, NoFormulaError
from mirrored.exporting.formulas import Series, is_constant
from mirrored.exporting.rules.arithmetic import workable
from mirrored.graph.tensor import Node

_END = 2**63 - 1


def _reshape(b: Builder, node: Node, x: str) -> str:
    """One size can be left for the runtime to work out: the one with no formula, or else the first that varies."""
    shape = b.series(node.output)
    if shape == b.series(node.inputs[0]):
        return x
    varying = [axis for axis, series in enumerate(shape) if not is_constant(series)]
    if not node.output.size:
        return b.add("Reshape", x, b.vector(shape), allowzero=1)
    left_open = next((axis for axis in varying if not b.has_formula(shape[axis])), varying[0] if varying else None)
    return b.add("Reshape", x, b.vector((-1,) if axis == left_open else s for axis, s in enumerate(shape)), allowzero=1)


def _broadcast(b: Builder, node: Node, x: str) -> str:
    shape = b.series(node.output)
    own = [None] * (len(shape) - node.inputs[0].ndim) + [*b.series(node.inputs[0])]
    return b.add("Expand", x, b.vector((1,) if new == old else new for new, old in zip(shape, own, strict=True)))


def _position(b: Builder, values: Sequence[int], sizes: Series) -> str:
    """The start or stop of a slice. As a negative index it is often constant, and then needs no formula."""
    from_back = [value - size for value, size in zip(values, sizes, strict=True)]
    if is_constant(values) and values[0] < 0:  # before the first element
        return b.constant([-_END])
    if is_constant(from_back) and not is_constant(values):
        return b.constant([from_back[0] or _END])
    return b.size(from_back if min(values) < 0 else values)


def _slice(b: Builder, node: Node, x: str) -> str:
    starts, stops, axes, steps = [], [], [], []
    for axis, sizes in enumerate(b.series(node.inputs[0])):
        picked = [ranges[axis] for ranges in b.attribute(node, "ranges")]
        if not (given := [r.step for r in picked if r is not None]):
            continue
        if not is_constant(given):
            raise NoFormulaError("a stride")
        spelt = [
            range(size)[:: 1 if given[0] > 0 else -1] if r is None else r for r, size in zip(picked, sizes, strict=True)
        ]
        starts.append(_position(b, [r.start for r in spelt], sizes))
        stops.append(_position(b, [r.stop for r in spelt], sizes))
        axes.append(axis)
        steps.append(given[0])
    return b.add("Slice", x, b.joined(starts), b.joined(stops), b.constant(axes), b.constant(steps)) if axes else x


def _pad(b: Builder, node: Node, x: str) -> str:
    places, dtype = b.attribute(node, "places"), node.output.dtype
    if not any(map(any, places)):
        return x
    if any(place and len(place[0]) > 1 and place[0].step != 1 for each in places for place in each):
        return _spread(b, node, x)
    before, after = [], []
    for axis, (old, new) in enumerate(zip(b.series(node.inputs[0]), b.series(node.output), strict=True)):
        with suppress(NoFormulaError):  # the two margins are often halves of the whole
            b.size(n - o for n, o in zip(new, old, strict=True))
        before.append(tuple(each[axis][0].start if each[axis] else 0 for each in places))
        after.append(tuple(n - o - start for n, o, start in zip(new, old, before[-1], strict=True)))
    wide = workable(dtype)
    padded = b.add("Pad", b.cast(x, dtype, wide), b.vector([*before, *after]), b.constant(node.attrs["value"], wide))
    return b.cast(padded, wide, dtype)


def _spread(b: Builder, node: Node, x: str) -> str:
    """A pad that leaves gaps, as the gradient of a strided slice does. Each cell picks an old one, or the filler."""
    if not is_constant(b.attribute(node, "places")):
        raise NoFormulaError("a stride")
    filler, rank = b.constant(node.attrs["value"], node.output.dtype), node.output.ndim
    for axis, (cells, size) in ((axis, place) for axis, place in enumerate(node.attrs["places"]) if place):
        extended = b.add("Pad", x, b.constant([at == rank + axis for at in range(2 * rank)]), filler)
        sources = [cells.index(at) if at in cells else len(cells) for at in range(size)]
        x = b.add("Gather", extended, b.constant(sources), axis=axis)
    return x


def _concatenate(b: Builder, node: Node, *parts: str) -> str:
    return b.add("Concat", *parts, axis=node.attrs["axis"])


def _clipped(b: Builder, indices: str, sizes: Series) -> str:
    last = b.add("Squeeze", b.size(size - 1 for size in sizes)) if not is_constant(sizes) else b.constant(sizes[0] - 1)
    return b.add("Clip", b.cast(indices, "int32", "int64"), b.constant(0), last)


def _gather(b: Builder, node: Node, table: str, indices: str) -> str:
    indices = _clipped(b, indices, b.series(node.inputs[0])[1])
    if set(b.series(node.inputs[1])[0]) == {1}:
        return b.add("Gather", table, b.add("Squeeze", indices, b.constant([0])), axis=1)
    return b.add("GatherND", table, b.add("Unsqueeze", indices, b.constant([2])), batch_dims=1)


def _scatter_add(b: Builder, node: Node, rows: str, indices: str) -> str:
    shape, dtype = b.series(node.output), node.output.dtype
    places = b.add("Expand", b.add("Unsqueeze", _clipped(b, indices, shape[1]), b.constant([2])), b.add("Shape", rows))
    zeros = b.add("Expand", b.constant(0, dtype), b.vector(shape))
    return b.add("ScatterElements", zeros, places, b.cast(rows, node.inputs[0].dtype, dtype), axis=1, reduction="add")


RULES: dict[str, Callable[..., str]] = {
    "reshape": _reshape,
    "broadcast": _broadcast,
    "transpose": lambda b, node, x: b.transposed(x, node.attrs["order"]),
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter_add": _scatter_add,
}
