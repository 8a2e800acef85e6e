"""Replacing primitives that the devices cannot run, or run poorly, by others."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mirrored.compiler.control.bodies import bodies_as_graphs
from mirrored.compiler.control.pruning import pruned
from mirrored.compiler.graph import Graph
from mirrored.graph.custom import aliasing
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import ScratchTrace, scoped, tracing


def decompose(graph: Graph, has_kernel: Callable[[Node], bool], is_split: bool) -> Graph:
    """Expand the primitives that have no kernel, or no partition rule if the batch `is_split`. Apply rewrites too."""
    used = {x for node in graph.nodes for x in node.inputs}
    nodes, waiting = [], graph.nodes[::-1]

    def applied(rule: Callable[..., Sequence[Tensor] | None], node: Node) -> list[Node]:
        parts = traced_nodes(node, lambda: rule(*node.inputs, **node.attrs))
        if any(part.op.is_control_flow for part in parts):  # such loops are there to save memory, so they stay rolled
            parts = bodies_as_graphs(replace(graph, nodes=pruned(parts, used.intersection(node.outputs)))).nodes
        used.update(x for part in parts for x in part.inputs)
        return parts

    while waiting:
        op = (node := waiting.pop()).op
        if op.decomposition and (not has_kernel(node) or (is_split and op.axes is None)):
            waiting += reversed(applied(op.decomposition, node))
        elif op.rewrite and (parts := applied(op.rewrite, node)):
            waiting += reversed(parts)
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def traced_nodes(node: Node, rule: Callable[[], Sequence[Tensor] | None]) -> list[Node]:
    """The nodes by which the rule computes the node's results, or none if it declines."""
    trace = ScratchTrace()
    with tracing(trace), scoped(node.output.scope):
        results = rule()
    return [] if results is None else [*trace.nodes, *aliasing(results, node.outputs)]
