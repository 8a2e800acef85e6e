"""The rewrites of loops and branches, in order. They come after differentiation, and before all other passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mirrored.compiler.control.bodies import as_graph, as_subgraph, bodies_as_graphs, map_bodies
from mirrored.compiler.control.chunking import in_chunks
from mirrored.compiler.control.code_motion import move_out_of_loop
from mirrored.compiler.control.pairing import pair_scans
from mirrored.compiler.control.pruning import pruned
from mirrored.compiler.decomposition import traced_nodes
from mirrored.compiler.graph import Graph
from mirrored.compiler.simplify import simplify
from mirrored.graph.control.switch import SWITCH, is_cheap, select_among_all
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor

# A rule gets a node and each tensor's producer. It traces another way to the node's results, or returns None.
_Rule = Callable[[Node, dict[Tensor, Node]], Sequence[Tensor] | None]


def optimize_control_flow(graph: Graph) -> Graph:
    """Apply the rewrites. Afterwards each body is a `Graph`, and no longer a `Subgraph`."""
    if not any(node.op.is_control_flow for node in graph.nodes):
        return graph
    graph = _applied(move_out_of_loop, _applied(_select_if_cheap, _tidied(graph)))
    return bodies_as_graphs(_applied(in_chunks, pair_scans(graph)))


def _applied(rule: _Rule, graph: Graph) -> Graph:
    return _tidied(replace(graph, nodes=_rewritten(graph.nodes, rule)))


def _tidied(graph: Graph) -> Graph:
    graph = _simplified(graph)
    return replace(graph, nodes=pruned(graph.nodes, ()))


def _simplified(graph: Graph) -> Graph:
    nodes = map_bodies(graph.nodes, lambda body: as_subgraph(_simplified(as_graph(body))))
    return simplify(replace(graph, nodes=nodes))


def _rewritten(nodes: Sequence[Node], rule: _Rule) -> list[Node]:
    def inside(body: Subgraph) -> Subgraph:
        return as_subgraph(simplify(as_graph(replace(body, nodes=_rewritten(body.nodes, rule)))))

    def replacement(node: Node) -> list[Node]:
        return (node.op.is_control_flow and traced_nodes(node, lambda: rule(node, makers))) or [node]

    makers = {y: node for node in nodes for y in node.outputs}
    return [each for node in map_bodies(nodes, inside) for each in replacement(node)]


def _select_if_cheap(node: Node, makers: dict[Tensor, Node]) -> Sequence[Tensor] | None:
    return (
        select_among_all(*node.inputs, **node.attrs) if node.op is SWITCH and is_cheap(node.attrs["bodies"]) else None
    )
