"""Replacing primitives that the devices cannot run, or run poorly, by others."""

from collections.abc import Callable, Sequence

from mirrored.compiler.graph import Graph
from mirrored.graph.custom import aliasing
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import ScratchTrace, scoped, tracing


def decompose(graph: Graph, has_kernel: Callable[[Node], bool], is_split: bool) -> Graph:
    """If the batch `is_split` between replicas, a primitive also needs a partition rule to stay whole."""

    def applied(rule: Callable[..., Sequence[Tensor] | None], node: Node) -> list[Node]:
        return traced_nodes(node, lambda: rule(*node.inputs, **node.attrs))

    def replacement(node: Node) -> list[Node]:
        op = node.op
        if op.decomposition and (not has_kernel(node) or (is_split and op.axes is None)):
            return [piece for part in applied(op.decomposition, node) for piece in replacement(part)]
        if op.rewrite and (parts := applied(op.rewrite, node)):
            return [piece for part in parts for piece in replacement(part)]
        return [node]

    return graph.with_nodes([piece for node in graph.nodes for piece in replacement(node)])


def traced_nodes(node: Node, rule: Callable[[], Sequence[Tensor] | None]) -> list[Node]:
    """The nodes by which the rule computes the node's results, or none if it declines."""
    trace = ScratchTrace()
    with tracing(trace), scoped(node.output.scope):
        results = rule()
    return [] if results is None else [*trace.nodes, *aliasing(results, node.outputs)]
