"""Finding the all-reduces that may travel in half precision: weights' gradients, never losses or statistics."""

from collections.abc import Collection

from mirrored.compiler.graph import Graph
from mirrored.graph.tensor import Node, Tensor

_LEAST_ELEMENTS = 1024  # a smaller one saves no time, and may be a count that the gradients are divided by


def narrow_gradients(graph: Graph, weights: Collection[int], dtype: str) -> Graph:
    """Mark the last sums on the way to the updates of `weights`, which are numbers of state slots."""
    wanted: set[Tensor] = set()
    nodes = []
    for node in reversed(graph.nodes):
        updates = node.op == "store" and node.attrs["slot"].kind == "state" and node.attrs["slot"].number in weights
        leads_there = updates or not wanted.isdisjoint(node.outputs)
        if leads_there and node.op != "all_reduce":
            wanted.update(x for x in node.inputs if x.dtype != "bool" and not graph.layouts.get(x))
        is_gradient = leads_there and node.op == "all_reduce" and _can_narrow(node)
        nodes.append(Node(node.op, node.inputs, node.outputs, node.attrs | {"sent_as": dtype}) if is_gradient else node)
    return graph.with_nodes(nodes[::-1])


def _can_narrow(node: Node) -> bool:
    return node.attrs["reduction"] == "sum" and node.output.dtype == "float32" and node.output.size >= _LEAST_ELEMENTS
