"""Transposes that undo each other across reshapes, as those on either side of attention with grouped heads do."""

from collections.abc import Iterable, Iterator

from mirrored.graph.shapes import RESHAPE, TRANSPOSE, is_barrier, reshaping
from mirrored.graph.tensor import Node, Shape, Tensor

# The order in which a tensor has the elements of another: nested loops, outermost first, each a count and a stride.
_Loops = tuple[tuple[int, int], ...]


def without_needless_transposes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Turn a transpose into a reshape of an earlier tensor that has its elements in the same order."""
    orders: dict[Tensor, tuple[Tensor, _Loops]] = {}
    firsts: dict[tuple[int, _Loops], Tensor] = {}
    for node in nodes:
        if node.op in (RESHAPE, TRANSPOSE) and not is_barrier(node) and node.output.size > 1:
            x, y = node.inputs[0], node.output
            source, before = orders.get(x, (x, ((x.size, 1),)))
            firsts.setdefault((id(source), before), x)
            if after := before if node.op is RESHAPE else _transposed(before, x.shape, node.attrs["order"]):
                orders[y] = source, after
                if node.op is TRANSPOSE and (id(source), after) in firsts:
                    node = reshaping(firsts[id(source), after], y)
        yield node


def _transposed(loops: _Loops, shape: Shape, order: Iterable[int]) -> _Loops | None:
    """The loops after a transpose, or None if an axis ends in the middle of a loop's step."""
    left, axes = list(loops), []
    for size in shape:
        own = []
        while size > 1:
            count, stride = left.pop(0)
            if max(count, size) % min(count, size):
                return None
            if count > size:
                left.insert(0, (count // size, stride))
                count, stride = size, stride * (count // size)
            own.append((count, stride))
            size //= count
        axes.append(own)
    return _joined(loop for axis in order for loop in axes[axis])


def _joined(loops: Iterable[tuple[int, int]]) -> _Loops:
    """The same order in the fewest loops."""
    joined: list[tuple[int, int]] = []
    for count, stride in loops:
        outer = joined.pop()[0] if joined and joined[-1][1] == count * stride else 1
        joined.append((outer * count, stride))
    return tuple(joined)
