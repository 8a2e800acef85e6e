"""Accumulating gradients with no exchange: each replica keeps the sum of its own, until an update needs the total."""

from collections.abc import Collection, Mapping, Sequence

from mirrored.compiler.graph import Graph, stored_state
from mirrored.compiler.primitives import STORE
from mirrored.compiler.simplify import simplify
from mirrored.compiler.walks import closure
from mirrored.graph import dtypes
from mirrored.graph.custom import aliasing
from mirrored.graph.elementwise import ADD, DIVIDE, MULTIPLY, SUBTRACT, WHERE
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.primitive import Kind
from mirrored.graph.tensor import Node, Tensor, constant


def linear_operands(node: Node) -> Sequence[int]:
    """The positions of the operands in which the node is linear, so that partial sums can pass through it."""
    if node.output.dtype in dtypes.HALF_PRECISION:
        return ()
    if node.op in (ADD, SUBTRACT, STORE):
        return range(len(node.inputs))
    if node.op is WHERE and node.inputs[0].size == 1:
        return 1, 2
    return (0,) if node.op in (MULTIPLY, DIVIDE) and node.inputs[1].size == 1 else ()


def accumulating(graph: Graph) -> set[Node]:
    """The linear nodes between the gradients and the accumulators."""
    wanted: set[Tensor] = set()
    found = set()
    for node in reversed(graph.nodes if graph.accumulators else []):
        if stored_state(node) in graph.accumulators or node.output in wanted:
            operands = linear_operands(node)
            wanted.update(node.inputs if node.op.rearranges else (node.inputs[i] for i in operands))
            found.update([node] if operands else [])
    return found


def dense_accumulators(graph: Graph) -> frozenset[int]:
    """The accumulators, by slot, except those of tables to which a step adds only a few rows."""
    makers = graph.producers()

    def operands(x: Tensor) -> list[Tensor]:
        node = makers[x]
        return [y for y in node.inputs if y.size > 1 and y in makers] if _passes_on(node) else []

    def is_dense(store: Node) -> bool:
        terms = (makers[x] for x in closure([store.output], operands) if not _passes_on(makers[x]))
        return not all(node.op is SCATTER_ADD and 2 * node.inputs[0].size < node.output.size for node in terms)

    return frozenset(n for node in graph.nodes if (n := stored_state(node)) in graph.accumulators and is_dense(node))


def _passes_on(node: Node) -> bool:
    return node.op.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.ALIAS)


def accumulate_early(graph: Graph) -> Graph:
    """Add each gradient as soon as it is there, so that the total can travel beside the backward pass."""
    if not (adding := {node for node in accumulating(graph) if node.op in (ADD, SUBTRACT, MULTIPLY, DIVIDE)}):
        return graph
    ready = {x: 0 if slot.kind == "input" else -1 for x, slot in graph.sources.items()}
    places = {}
    for position, node in enumerate(graph.nodes):
        earliest = max((ready.get(x, -1) for x in node.inputs), default=-1)
        # Scalars that need no batch, such as the loss scale's reciprocal, move to the front.
        is_scalar = earliest < 0 and node.output.size == 1 and node.op is not STORE
        places[node] = earliest if node in adding or is_scalar else position
        ready.update(dict.fromkeys(node.outputs, places[node]))
    return graph.with_nodes(sorted(graph.nodes, key=places.__getitem__))


def only_accumulating(graph: Graph, due: Collection[Tensor]) -> Graph:
    """The graph with the `due` flags set to false. It has no update, and so needs no all-reduce of gradients."""
    known, nodes = dict.fromkeys(due, constant(False)), list[Node]()
    for node in graph.nodes:
        if (value := _folded(node, known)) is not None:
            known[node.output] = value
        nodes += aliasing((known[node.output],), node.outputs) if node.output in known else [node]
    graph = simplify(graph.with_nodes(nodes))
    return graph.with_nodes(
        [
            node
            for node in graph.nodes
            if node.op is not STORE or graph.sources.get(node.inputs[0]) != node.attrs["slot"]
        ]
    )


def _folded(node: Node, known: Mapping[Tensor, Tensor]) -> Tensor | None:
    """The node's result if it follows from `known` scalars, as the choice of a `cond` follows from its flag."""
    if not node.op.is_elementwise or node.op is STORE or node.output.ndim or known.keys().isdisjoint(node.inputs):
        return None
    arrays = [value for x in node.inputs if (value := known.get(x, x).data) is not None]
    if len(arrays) < len(node.inputs):
        return None
    return constant(node.op.run(arrays, [node.output.dtype], node.attrs)[0], node.output.dtype)
