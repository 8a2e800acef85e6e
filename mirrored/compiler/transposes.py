"""Computing with the channels last between the transposes of a "channels_first" model, so that those cancel.

A convolution's result is transposed to put its channels first, and the next convolution moves them back. This pass
sinks the first transpose below whatever lies between (a bias, an activation, normalization, a skip connection) until
it meets the second. Gradients make the same pairs.
"""

from collections.abc import Sequence
from typing import Any

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import STORE
from mirrored.compiler.simplify import simplify
from mirrored.graph.elementwise import BROADCAST
from mirrored.graph.shapes import CONCATENATE, PAD, RESHAPE, SLICE, TRANSPOSE, reshaping, transposing
from mirrored.graph.tensor import Node, Tensor

_DEPTH = 16  # of the elementwise work, such as a dropout mask, that is redone with the channels last


def sink_transposes(graph: Graph) -> Graph:
    """Sink the transposes, and keep the result only if it transposes fewer bytes."""
    if not any(map(_puts_channels_first, graph.nodes)):
        return graph
    sinker = _Sinker(graph)
    for node in graph.nodes:
        sinker.visit(node)
    # With no convolution at the other end, as between an MLP-Mixer's layers, nothing cancels.
    return min(simplify(graph.with_nodes(sinker.nodes)), graph, key=_transposed_bytes)


def _transposed_bytes(graph: Graph) -> int:
    return sum(node.output.nbytes for node in graph.nodes if node.op is TRANSPOSE)


def _first(rank: int) -> tuple[int, ...]:
    """The order that makes the last axis the second."""
    return (0, rank - 1, *range(1, rank - 1))


def _last(items: Sequence[Any]) -> tuple[Any, ...]:
    """One item for each axis, such as a shape, with the second moved to the end."""
    return (items[0], *items[2:], items[1])


def _puts_channels_first(node: Node) -> bool:
    return node.op is TRANSPOSE and node.attrs["order"] == _first(node.output.ndim)


def _attributes(node: Node) -> dict[str, Any] | None:
    """The node's attributes for channels-last operands, or None if it cannot work on those."""
    op, attrs, moved = node.op, node.attrs, _first(node.output.ndim)
    if op.is_reduction:
        return attrs | {"axes": tuple(sorted(moved[axis] for axis in attrs["axes"]))}
    if op is CONCATENATE:
        return attrs | {"axis": moved[attrs["axis"]]}
    if name := {SLICE: "ranges", PAD: "places", BROADCAST: "shape"}.get(op):
        return attrs | {name: _last(attrs[name])}
    return attrs if op.is_elementwise and op is not STORE else None


class _Sinker:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.producers = graph.producers()
        self.sunk: dict[Tensor, Tensor] = {}  # what each transposed tensor is a transpose of
        self.free: dict[tuple[Tensor, int], Tensor | None] = {}

    def visit(self, node: Node) -> None:
        y = node.output
        if _puts_channels_first(node):
            self.sunk[y] = node.inputs[0]
        elif any(x in self.sunk and x.ndim == y.ndim for x in node.inputs) and (moved := self.redone(node)) is not None:
            node, self.sunk[y] = transposing(moved, _first(y.ndim), y), moved
        self.add(node)

    def redone(self, node: Node, depth: int = 0) -> Tensor | None:
        """The node's result with the channels last, unless that would take a copy of an operand."""
        if (attrs := _attributes(node)) is None:
            return None
        operands = [self.channels_last(x, node.output.ndim, depth) for x in node.inputs]
        if any(x is None for x in operands):
            return None
        return self.add(Node.of(node.op, [x for x in operands if x is not None], **attrs))

    def channels_last(self, x: Tensor, rank: int, depth: int) -> Tensor | None:
        """`x`, as it broadcasts to `rank` axes, with the channels last. None if that would take a copy."""
        if x in self.sunk and x.ndim == rank:
            return self.sunk[x]
        if (x, rank) not in self.free:
            self.free[x, rank] = self.rearranged(x, rank, depth)
        return self.free[x, rank]

    def rearranged(self, x: Tensor, rank: int, depth: int) -> Tensor | None:
        if not x.ndim:
            return x
        shape, order = (1,) * (rank - x.ndim) + x.shape, _last(range(rank))
        result = Tensor(_last(shape), x.dtype)
        if x.data is not None:
            result.data = x.data.reshape(shape).transpose(order).copy()
            return result
        if transposing(Tensor(shape, x.dtype), order, result).op is RESHAPE:
            return self.add(reshaping(x, result))
        node = self.producers.get(x)
        can_redo = node is not None and node.op.is_elementwise and x.ndim == rank and depth < _DEPTH
        return self.redone(node, depth + 1) if node and can_redo else None

    def add(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return node.output
