"""Finding the all-reduces of weights' gradients. Only they may travel in half precision, never losses or statistics."""

from collections.abc import Mapping

from mirrored.compiler.graph import Graph, stored_state
from mirrored.compiler.primitives import ALL_REDUCE
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST
from mirrored.graph.tensor import Node, Tensor

_LEAST_ELEMENTS = 1024  # a smaller one saves no time, and may be a count that the gradients are divided by


def gradient_sums(graph: Graph) -> list[Node]:
    """The last all-reduces before the weights' updates, in order. Small ones are left out."""
    wanted: set[Tensor] = set()
    found = []
    for node in reversed(graph.nodes):
        if stored_state(node) not in graph.weights and wanted.isdisjoint(node.outputs):
            continue
        if node.op is not ALL_REDUCE:
            wanted.update(x for x in node.inputs if x.dtype != "bool" and not graph.layouts.get(x))
        elif node.attrs["reduction"] == "sum" and node.output.size >= _LEAST_ELEMENTS:
            found.append(node)
    return found[::-1]


def unwidened(total: Node, makers: Mapping[Tensor, Node]) -> Tensor:
    """An all-reduce's operand, in half precision if it was computed so, as convolutions' gradients are."""
    node = makers.get(total.inputs[0])
    return (
        node.inputs[0]
        if node and node.op is CAST and node.inputs[0].dtype in dtypes.HALF_PRECISION
        else total.inputs[0]
    )


def compress_gradients(graph: Graph, dtype: str) -> Graph:
    """Mark the all-reduces of float32 gradients to be sent as `dtype`."""
    if graph.accumulators and dtype == "float16":  # they hold unscaled gradients, which would vanish
        return graph
    narrow = {node for node in gradient_sums(graph) if node.output.dtype == "float32"}
    return graph.with_nodes(
        [Node(n.op, n.inputs, n.outputs, n.attrs | {"sent_as": dtype}) if n in narrow else n for n in graph.nodes]
    )
