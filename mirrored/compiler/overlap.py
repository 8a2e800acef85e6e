"""Moving kernels that are off the critical path to a side stream.

The critical path is the chain of matmuls and other heavy primitives. Running the rest beside it hides the launches of
small kernels, and overlaps weight gradients, which are compute-bound, with the memory-bound kernels that follow.
"""

import math
from dataclasses import replace

from mirrored.compiler.control.bodies import map_bodies
from mirrored.compiler.control.pairing import on_two_streams
from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import ALL_REDUCE
from mirrored.graph.control.scan import SCAN
from mirrored.graph.primitive import Kind
from mirrored.graph.tensor import Node, Tensor

_LIGHT = (Kind.LIGHT, Kind.COLLECTIVE)
_SMALL_ELEMENTS = 1 << 14
_HUGE_ELEMENTS = 1 << 24  # so many keep a card busy by themselves


def overlap(graph: Graph, is_memory_short: bool) -> Graph:
    """Reorder the nodes, and fill `aside`. That keeps results live longer, so large ones stay if memory is short."""
    nodes = [map_bodies([node], on_two_streams)[0] if node.op is SCAN else node for node in graph.nodes]
    graph = replace(graph, nodes=nodes)
    feeding = _feeding_products(graph)
    early = _from_weights_alone(graph, _SMALL_ELEMENTS if is_memory_short else math.inf)
    last = _after_the_exchange(graph, feeding)
    rest = _in_clusters([node for node in graph.nodes if node not in early and node not in last], feeding)
    # Once the chain has ended there is nothing left to run beside, except for the exchange.
    end = max((position for position, node in enumerate(rest) if node in feeding), default=0)
    late = {n for position, n in enumerate(rest) if n not in feeding and (position < end or n.op is ALL_REDUCE)}
    if is_memory_short:
        late = {node for node in late if node.op.is_collective or node.output.size < _HUGE_ELEMENTS}
    late.update(node for node in last if node.op is ALL_REDUCE and node not in feeding)
    return replace(graph, nodes=[*early, *rest, *last], aside={*early, *late} if feeding else late)


def _after_the_exchange(graph: Graph, feeding: set[Node]) -> dict[Node, None]:
    """The nodes that need a background collective. They go last, as waiting for it would block their stream."""
    travelling: set[Tensor] = set()
    last: dict[Node, None] = {}
    for node in graph.nodes:
        if not travelling.isdisjoint(map(graph.base, node.inputs)):
            last[node] = None
        if node in last or (node not in feeding and node.op.is_collective and not node.attrs.get("prefetch")):
            travelling.update(node.outputs)
    return last


def _feeding_products(graph: Graph) -> set[Node]:
    """The critical path: the nodes that a matmul, or another heavy primitive, has to wait for."""
    wanted: set[Tensor] = set()
    feeding = set()
    for node in reversed(graph.nodes):
        # What the host takes part in stays on the main stream, and in its place.
        is_wanted = not wanted.isdisjoint(node.outputs) or node.op.kind in (Kind.HOST, Kind.CONTROL)
        if is_wanted and not node.attrs.get("background"):
            feeding.add(node)
        if is_wanted or node.op.kind not in _LIGHT:
            wanted.update(map(graph.base, node.inputs))
    return feeding


def _in_clusters(nodes: list[Node], feeding: set[Node]) -> list[Node]:
    """Delay small side-stream nodes until a large one comes, since forking a stream costs more than a small kernel."""
    ordered: list[Node] = []
    held: list[Node] = []
    for node in nodes:
        if node in feeding:
            ordered.append(node)
            continue
        held.append(node)
        if any(x.size > _SMALL_ELEMENTS for x in (*node.inputs, *node.outputs)):
            ordered += held
            held = []
    return ordered + held


def _from_weights_alone(graph: Graph, most_elements: float) -> dict[Node, None]:
    """The nodes that need none of the batch, in order. They can start with the step, if they take little memory."""
    known = {x for x, slot in graph.sources.items() if slot.kind == "state"}
    early: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op.kind is not Kind.LIGHT or node.attrs.get("slots") or any(graph.layouts.get(y) for y in node.outputs):
            continue
        ready = all(x.data is not None or x in known for x in map(graph.base, node.inputs))
        if ready and max(y.size for y in node.outputs) <= min(2 * sum(x.size for x in node.inputs), most_elements):
            early[node] = None
            known.update(node.outputs)
    return early
