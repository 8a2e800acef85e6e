"""Checking that a graph is well formed. The tests do that after every pass."""

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Split
from mirrored.graph.printer import format_graph
from mirrored.graph.tensor import Node, Tensor


class MalformedGraphError(Exception):
    """A pass has a bug. The message ends with the graph."""


def verify(graph: Graph, stage: str = "tracing") -> None:
    """Raise unless each tensor is defined once and before its uses, as its primitive's shape rule says."""
    try:
        _verify(graph)
    except (ValueError, TypeError) as error:
        raise MalformedGraphError(f"After {stage}: {error}\n{format_graph(graph)}") from error


def _verify(graph: Graph) -> None:
    defined = set(graph.sources)
    for view in graph.views.values():
        _verify_results(view, graph)
    for node in graph.nodes:
        if any(x.data is None and x not in defined for x in map(graph.base, node.inputs)):
            raise ValueError(f"{node.op.name} reads a tensor that nothing before it defines.")
        if not defined.isdisjoint(node.outputs):
            raise ValueError(f"{node.op.name} defines a tensor a second time.")
        _verify_results(node, graph)
        for body in node.attrs.get("bodies", ()):
            _verify(body)
        defined.update(node.outputs)
    if not defined.issuperset(graph.results):
        raise ValueError("A result is never stored.")


def _verify_results(node: Node, graph: Graph) -> None:
    wanted, found = node.op.result_specs(node.inputs, node.attrs), [(y.shape, y.dtype) for y in node.outputs]
    if wanted != found:
        raise ValueError(f"{node.op.name} has results {found}, but its shape rule gives {wanted}.")
    if not all(_fits_layout(y, graph) for y in node.outputs):
        raise ValueError(f"A result of {node.op.name} is split along an axis that cannot hold the batch.")


def _fits_layout(y: Tensor, graph: Graph) -> bool:
    split = graph.layouts.get(y)
    if not isinstance(split, Split):
        return True
    return split.axis < y.ndim and y.shape[split.axis] % max(split.outer * split.inner, 1) == 0
