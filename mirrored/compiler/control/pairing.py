"""Running two independent loops at the same time, such as a `Bidirectional` layer's.

Small steps leave most of a card waiting, so two take hardly longer than one. The loops first become one node. If that
is a scan, its body later gets a stream for each of them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from mirrored.compiler.decomposition import traced_nodes
from mirrored.compiler.graph import Graph
from mirrored.compiler.walks import closure
from mirrored.graph.control.scan import SCAN, Tensors, in_groups, scan
from mirrored.graph.shapes import is_barrier
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Node, Tensor

_MOST_ELEMENTS = 1 << 18  # in the result of a step's product. Larger ones fill a card by themselves.


def paired(
    nodes: Sequence[Node], form: Callable[[Node], Hashable], joined: Callable[[Node, Node], list[Node]]
) -> list[Node]:
    """Replace each two consecutive, independent nodes that have the same `form` by `joined(first, second)`."""
    done: list[Node] = []
    single, last_form = 0, None  # of the last such node, unless it has a partner
    for node in nodes:
        if (own := form(node)) is None:
            done.append(node)
        elif own == last_form and (around := _made_way(done[single], done[single + 1 :], node)):
            done[single:], last_form = [*around[0], *joined(done[single], node), *around[1]], None
        else:
            single, last_form = len(done), own
            done.append(node)
    return done


def as_one(first: Node, second: Node) -> Node:
    """A node like the first, with the operands and the results of both."""
    return Node(first.op, (*first.inputs, *second.inputs), (*first.outputs, *second.outputs), first.attrs)


def _made_way(first: Node, between: Sequence[Node], second: Node) -> tuple[list[Node], list[Node]] | None:
    """Divide the nodes in between into those that go before the pair and those after it. None if it cannot form."""
    # Behind a barrier comes a recomputation, which would save no memory if it ran any sooner.
    if any(is_barrier(node) or node.op.has_effects or node.op.runs_on_host for node in all_nodes(between)):
        return None
    before, after, later = [], [], set(first.outputs)
    for node in between:
        if later.isdisjoint(node.inputs):
            before.append(node)
        else:
            after.append(node)
            later.update(node.outputs)
    return (before, after) if later.isdisjoint(second.inputs) else None


def pair_scans(graph: Graph) -> Graph:
    """Merge independent scans of one length whose steps are small. The bodies must still be subgraphs."""

    def form(node: Node) -> Hashable:
        is_small = node.op is SCAN and _has_small_steps(node.attrs["bodies"][0].nodes)
        return (node.attrs["length"], node.attrs["reverse"]) if is_small else None

    return replace(
        graph, nodes=paired(graph.nodes, form, lambda *two: traced_nodes(as_one(*two), lambda: _fused(*two)))
    )


def _has_small_steps(body: Sequence[Node]) -> bool:
    sizes = [node.output.size for node in body if node.op.is_library_call]
    ops = {node.op for node in body}
    is_plain = not any(op.is_control_flow or op.is_collective or op.runs_on_host or op.has_effects for op in ops)
    return is_plain and 0 < max(sizes, default=0) <= _MOST_ELEMENTS


def _fused(first: Node, second: Node) -> Tensors:
    """Trace one scan that computes both, and return the results of both."""
    (init, xs, fixed), (other_init, other_xs, other_fixed) = (
        in_groups(node.inputs, node.attrs["carries"], node.attrs["sequences"]) for node in (first, second)
    )

    def step(carries: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        one = first.attrs["bodies"][0].inline(*carries[: len(init)], *slices[: len(xs)], *fixed)
        other = second.attrs["bodies"][0].inline(*carries[len(init) :], *slices[len(xs) :], *other_fixed)
        return one[: len(init)] + other[: len(other_init)], one[len(init) :] + other[len(other_init) :]

    last, ys = scan(step, init + other_init, xs + other_xs, first.attrs["length"], first.attrs["reverse"])
    count = len(first.outputs) - len(init)
    return [*last[: len(init)], *ys[:count], *last[len(init) :], *ys[count:]]


def on_two_streams(body: Graph) -> Graph:
    """Put every second independent chain of matmuls in a fused scan body on the side stream."""
    if not _has_small_steps(nodes := body.nodes[:-1]):
        return body
    linked: dict[Tensor, list[Tensor]] = defaultdict(list)
    makers = {y: node.output for node in nodes for y in node.outputs}
    for node in nodes:
        for maker in (makers[x] for x in map(body.base, node.inputs) if x in makers):
            linked[maker].append(node.output)
            linked[node.output].append(maker)
    chains: list[dict[Tensor, None]] = []
    for node in nodes:
        if node.op.is_library_call and not any(node.output in chain for chain in chains):
            chains.append(closure([node.output], linked.__getitem__))
    return replace(body, aside={node for node in nodes if any(node.output in chain for chain in chains[1::2])})
