"""Pairing independent recurrences, and turning those that have no kernel into scans, before loops are optimized."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from mirrored.compiler.control.bodies import as_graph, as_subgraph, map_bodies
from mirrored.compiler.control.pairing import as_one, paired
from mirrored.compiler.decomposition import traced_nodes
from mirrored.compiler.graph import Graph
from mirrored.compiler.simplify import simplify
from mirrored.graph.recurrence import RECURRENCE, RECURRENCE_GRAD, multiply_adds, result_roles
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Node, Tensor

_RECURRENCES = (RECURRENCE, RECURRENCE_GRAD)
# In a replica's step. The kernel takes a few rows at a time, so with more than this a library's products are quicker.
_MOST_MULTIPLY_ADDS = 400_000_000


def prepare_recurrences(graph: Graph, has_kernel: Callable[[Node], bool], replicas: int) -> Graph:
    """Pair the recurrences, and decompose those that no kernel runs well. Bodies stay subgraphs."""
    if not any(node.op in _RECURRENCES for node in all_nodes(graph.nodes)):
        return graph

    def replacement(node: Node) -> list[Node]:
        if node.op not in _RECURRENCES or (has_kernel(node) and _step_cost(node) <= _MOST_MULTIPLY_ADDS * replicas):
            return [node]
        return traced_nodes(node, lambda: node.op.decomposition and node.op.decomposition(*node.inputs, **node.attrs))

    nodes = map_bodies(graph.nodes, lambda body: as_subgraph(prepare_recurrences(as_graph(body), has_kernel, replicas)))
    graph = simplify(replace(graph, nodes=nodes))
    used = {x for node in graph.nodes for x in node.inputs}
    nodes = [_saving_if_used(node, used) if node.op is RECURRENCE else node for node in graph.nodes]
    nodes = paired(nodes, _form, lambda first, second: [as_one(first, second)])
    return replace(graph, nodes=[each for node in nodes for each in replacement(node)])


def _saving_if_used(node: Node, used: set[Tensor]) -> Node:
    """Drop the results that a recurrence saves for its gradient, if nothing reads them."""
    attrs: dict[str, Any] = node.attrs | {"saves": False}
    count = len(result_roles(**attrs))
    return Node(node.op, node.inputs, node.outputs[:count], attrs) if used.isdisjoint(node.outputs[count:]) else node


def _step_cost(node: Node) -> float:
    return multiply_adds(*node.inputs) / len(node.inputs[0])


def _form(node: Node) -> Hashable:
    """A key that is equal for two recurrences that can share a kernel, or the launches of a scan."""
    if node.op not in _RECURRENCES:
        return None
    return node.op, tuple(node.attrs.items()), tuple((x.shape, x.dtype) for x in node.inputs)
