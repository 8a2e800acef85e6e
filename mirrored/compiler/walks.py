"""Following a graph from some of its tensors, as far as a pass allows."""

from collections.abc import Callable, Iterable, Mapping

from mirrored.graph.tensor import Node, Tensor


def closure(start: Iterable[Tensor], neighbours: Callable[[Tensor], Iterable[Tensor]]) -> dict[Tensor, None]:
    """The tensors that can be reached from `start`, in the order found."""
    found = dict.fromkeys(start)
    left = list(found)
    while left:
        new = [x for x in dict.fromkeys(neighbours(left.pop())) if x not in found]
        found.update(dict.fromkeys(new))
        left += new
    return found


def ancestors(
    wanted: Iterable[Tensor], maker: Callable[[Tensor], Node | None], order: Mapping[Node, int]
) -> list[Node]:
    """The nodes that compute `wanted`, in order, from the tensors for which `maker` names none."""
    tensors = closure(wanted, lambda x: node.inputs if (node := maker(x)) else ())
    return sorted({node for x in tensors if (node := maker(x))}, key=order.__getitem__)
