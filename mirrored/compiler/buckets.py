"""Merging all-reduces into buckets, each started as soon as it is full or one of its results is needed."""

from collections import defaultdict
from dataclasses import replace

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Layout
from mirrored.compiler.primitives import ALL_GATHER, ALL_REDUCE
from mirrored.graph.tensor import Node, Tensor

# The dtype, the reduction, and whether it can wait: batch statistics must never queue behind a gradient.
# Then the narrower dtype that it travels in, if any, and the layout of a result that is not wanted whole.
_Key = tuple[str, str, bool, str | None, Layout]


def bucket(graph: Graph, full_bytes: float) -> Graph:
    """Merge the all-reduces into buckets. Afterwards each has any number of operands, and one result for each."""
    if not graph.has(ALL_REDUCE, ALL_GATHER):
        return graph
    reduces = {graph.base(node.inputs[0]): node for node in graph.nodes if node.op is ALL_REDUCE}
    made = graph.producers()
    ahead = {graph.base(n.inputs[0]): n for n in graph.nodes if n.attrs.get("background")}  # gathers start at once too
    ahead = {x: node for x, node in ahead.items() if x in made and made[x].op is not ALL_REDUCE}
    hoisted = set(ahead.values())
    filling: dict[_Key, list[Node]] = defaultdict(list)
    pending: dict[Tensor, _Key] = {}
    nodes = []

    def start(key: _Key) -> None:
        members = filling.pop(key)
        inputs, outputs = tuple(m.inputs[0] for m in members), tuple(m.output for m in members)
        attrs = dict(zip(("dtype", "reduction", "background", "sent_as"), key, strict=False))
        nodes.append(Node(ALL_REDUCE, inputs, outputs, attrs))
        for output in outputs:
            del pending[output]

    for node in graph.nodes:
        if node.op is ALL_REDUCE or node in hoisted:
            continue
        for base in map(graph.base, node.inputs):
            if base in pending:
                start(pending[base])
        nodes += [node, *(ahead[x] for x in node.outputs if x in ahead)]
        for member in (reduces[x] for x in node.outputs if x in reduces):
            can_wait, layout = member in graph.aside, graph.layouts.get(member.output)
            sent_as = member.attrs.get("sent_as") if can_wait else None
            key = (member.output.dtype, member.attrs["reduction"], can_wait, sent_as, layout)
            filling[key].append(member)
            pending[member.output] = key
            if layout or sum(m.output.nbytes for m in filling[key]) >= full_bytes:
                start(key)
    return replace(graph, nodes=nodes)
