"""The layouts of a loop's or a branch's operands and results, and of all that its bodies compute.

A condition is never split, so all replicas take the same path, and the collectives in a body always match.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Layout, Own, Partial, Split
from mirrored.graph import dtypes
from mirrored.graph.control.scan import SCAN, in_groups
from mirrored.graph.control.switch import SWITCH
from mirrored.graph.elementwise import ADD, SUBTRACT
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Node

# Partitions a body, given the layouts of its inputs and of its first results. The other results stay as they come.
PartitionBody = Callable[[Graph, Sequence[Layout], Sequence[Layout]], Graph]


def partition_control(node: Node, given: list[Layout], partition: PartitionBody) -> tuple[Node, list[Layout]]:
    """The node with partitioned bodies, and the layouts of its operands and then of its results."""
    bodies, layouts = (_switch if node.op is SWITCH else _loop)(node, given, partition)
    return replace(node, attrs=node.attrs | {"bodies": tuple(bodies)}), layouts


def _switch(node: Node, given: list[Layout], partition: PartitionBody) -> tuple[list[Graph], list[Layout]]:
    operands = [None, *map(_summed, given[1:])]
    natural = [_result_layouts(partition(body, operands, ())) for body in node.attrs["bodies"]]
    results = list(map(_common, zip(*natural, strict=True)))
    return [partition(body, operands, results) for body in node.attrs["bodies"]], [*operands, *results]


def _common(layouts: Sequence[Layout]) -> Layout:
    """A layout that all of these can be converted to."""
    if len(set(layouts)) == 1:
        return layouts[0]
    return next((layout for kind in (Split, Own) for layout in layouts if isinstance(layout, kind)), None)


def _loop(node: Node, given: list[Layout], partition: PartitionBody) -> tuple[list[Graph], list[Layout]]:
    (whole,), summed = node.attrs["bodies"], list(map(_summed, given))
    init, sequences, fixed = in_groups(summed, node.attrs["carries"], node.attrs.get("sequences", 0))
    sequences = [None if isinstance(layout, Split) and layout.axis == 0 else layout for layout in sequences]
    others = [*(_shifted(layout, -1) for layout in sequences), *fixed]
    carries, body = _fixed_point(whole, init, others, partition)
    if _collectives(body):  # perhaps only because a carry adds up sums over the batch, which could stay partial
        hopeful = [Partial() if old is None and _adds_up(whole, n) else old for n, old in enumerate(carries)]
        if hopeful != carries:
            other = _fixed_point(whole, hopeful, others, partition)
            carries, body = min((carries, body), other, key=lambda choice: _collectives(choice[1]))
    stacked = [_shifted(layout, 1) for layout in _result_layouts(body)[len(carries) :]] if node.op is SCAN else []
    return [body], [*carries, *sequences, *fixed, *carries, *stacked]


def _fixed_point(
    whole: Graph, carries: list[Layout], others: list[Layout], partition: PartitionBody
) -> tuple[list[Layout], Graph]:
    """Layouts that the carries can keep from one iteration to the next, and the body for those."""
    while True:
        body = partition(whole, [*carries, *others], ())
        natural = _result_layouts(body)[: len(carries)]
        if natural == carries:
            return carries, body
        settled = list(map(_next_guess, carries, natural))
        if settled == carries:
            return carries, partition(whole, [*carries, *others], carries)
        carries = settled


def _next_guess(start: Layout, end: Layout) -> Layout:
    """The next layout to try for a carry. It only moves from partial to replicated to split, so the search ends."""
    return None if isinstance(start, Partial) and end != start else _common([start, end])


def _adds_up(body: Graph, carry: int) -> bool:
    result = body.nodes[-1].inputs[carry]
    maker = body.producers().get(result)
    return maker is not None and maker.op in (ADD, SUBTRACT) and result.dtype not in dtypes.HALF_PRECISION


def _collectives(body: Graph) -> int:
    return sum(node.op.is_collective for node in all_nodes(body.nodes))


def _result_layouts(body: Graph) -> list[Layout]:
    return [body.layouts.get(y) for y in body.results]


def _summed(layout: Layout) -> Layout:
    """Replicated in place of partial: a sum is all-reduced once before the node, not each time a body needs it."""
    return None if isinstance(layout, Partial) else layout


def _shifted(layout: Layout, axes: int) -> Layout:
    return replace(layout, axis=layout.axis + axes) if isinstance(layout, Split) else layout
