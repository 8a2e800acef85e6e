"""What the passes work on. Shapes stay those of the whole batch until the program is lowered."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from mirrored.compiler.layouts import Layout, Partial, Sharded
from mirrored.compiler.primitives import ALL_REDUCE, SINKS, STORE
from mirrored.compiler.program import Slot
from mirrored.graph.elementwise import CAST
from mirrored.graph.primitive import Primitive
from mirrored.graph.reductions import ALL_FINITE
from mirrored.graph.shapes import RESHAPE, barrier_attrs
from mirrored.graph.subgraph import consumers_of
from mirrored.graph.tensor import Node, Tensor


def stored_state(node: Node) -> int | None:
    """The number of the variable that the node stores to, or None if it stores to none."""
    return node.attrs["slot"].number if node.op is STORE and node.attrs["slot"].kind == "state" else None


@dataclass(eq=False)
class Graph:
    """A step's nodes in order, with what the passes have decided about its tensors."""

    nodes: list[Node]
    sources: dict[Tensor, Slot]  # the inputs and variables, which no node computes
    weights: frozenset[int] = frozenset()  # the state slots whose gradients were taken
    accumulators: frozenset[int] = frozenset()  # those that sum gradients, of which each replica keeps its own part
    results: tuple[Tensor, ...] = ()  # of the stores to its outputs in order or, in a body, of its return
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    sharded_state: dict[int, Sharded] = field(default_factory=dict)  # the slots of which a replica has only its part
    views: dict[Tensor, Node] = field(default_factory=dict)  # fusion moves them here, out of `nodes`
    aside: set[Node] = field(default_factory=set)  # the nodes that run on a side stream
    whole_inputs: frozenset[int] = frozenset()  # the input slots that are not batches, and that every replica gets
    has_chunks: bool = False  # whether its logits are computed a chunk of rows at a time

    def with_nodes(self, nodes: list[Node]) -> "Graph":
        """This graph with other nodes, after dead code elimination."""
        needed: set[Tensor] = set()
        live = []
        for node in reversed(nodes):
            if node.op in SINKS or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                live.append(node)
        return replace(self, nodes=live[::-1])

    def has(self, *ops: Primitive) -> bool:
        """Whether some node, other than those in bodies, applies one of these primitives."""
        return not {node.op for node in self.nodes}.isdisjoint(ops)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.sources)

    def new_node(self, op: Primitive, inputs: Iterable[Tensor], layout: Layout, **attrs: Any) -> Node:
        """A node with one result, which has this layout. The caller puts it among the nodes."""
        node = Node.of(op, inputs, **attrs)
        self.layouts[node.output] = layout
        return node

    def new_barrier(self, x: Tensor) -> Node:
        """An optimization barrier on `x`, with the layout of `x`. The caller puts it among the nodes."""
        return self.new_node(RESHAPE, [x], self.layouts.get(x), **barrier_attrs(x))

    def checked_by_all(self, tensors: tuple[Tensor, ...], verdict: Tensor) -> list[Node]:
        """The nodes that define `verdict` as whether these tensors are finite on every replica."""
        own = self.new_node(ALL_FINITE, tensors, Partial("min"))
        number = self.new_node(CAST, own.outputs, Partial("min"), dtype="int32")
        least = self.new_node(ALL_REDUCE, number.outputs, None, reduction="min")
        return [own, number, least, Node(CAST, least.outputs, (verdict,), {"dtype": "bool"})]

    def producers(self) -> dict[Tensor, Node]:
        return {output: node for node in self.nodes for output in node.outputs}

    def consumers(self) -> dict[Tensor, list[Node]]:
        return consumers_of(self.nodes)

    def base(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one is a view of."""
        while tensor in self.views:
            tensor = self.views[tensor].inputs[0]
        return tensor


class GraphRewriter:
    """The base of a pass that builds a new list of `nodes` for `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[Node]()

    def add(self, op: Primitive, inputs: Iterable[Tensor], layout: Layout, **attrs: Any) -> Tensor:
        """Append a new node, and return its result, which has this layout."""
        self.nodes.append(self.graph.new_node(op, inputs, layout, **attrs))
        return self.nodes[-1].output
