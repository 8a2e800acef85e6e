"""Bodies as graphs of their own, so that the ordinary passes can work on them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import RETURN
from mirrored.compiler.program import Slot
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node


def as_graph(body: Subgraph) -> Graph:
    """The body as a graph. Its last node is a "return", which passes see as an ordinary use of the results."""
    last = Node.of(RETURN, body.results)
    sources = {x: Slot("argument", number) for number, x in enumerate(body.inputs)}
    return Graph([*body.nodes, last], sources, results=last.outputs)


def as_subgraph(body: Graph) -> Subgraph:
    *nodes, last = body.nodes
    return Subgraph(body.inputs, nodes, last.inputs)


def map_bodies(nodes: Iterable[Node], function: Callable[[Any], Any]) -> list[Node]:
    """The nodes, with the function's result in place of each of their bodies."""
    return [
        replace(node, attrs=node.attrs | {"bodies": tuple(map(function, node.attrs["bodies"]))})
        if node.op.is_control_flow
        else node
        for node in nodes
    ]


def bodies_as_graphs(graph: Graph) -> Graph:
    return replace(graph, nodes=map_bodies(graph.nodes, lambda body: bodies_as_graphs(as_graph(body))))


def at_every_depth(rewrite: Callable[..., Graph], graph: Graph, *arguments: Any) -> Graph:
    """Apply a pass to the innermost bodies first, and to the graph itself last."""
    nodes = map_bodies(graph.nodes, lambda body: at_every_depth(rewrite, body, *arguments))
    return rewrite(replace(graph, nodes=nodes), *arguments)
