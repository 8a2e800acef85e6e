"""Dead code elimination that reaches into bodies: unused results, carries and operands all go."""

from collections.abc import Collection, Iterable, Sequence

from mirrored.compiler.primitives import SINKS
from mirrored.graph.control.scan import SCAN
from mirrored.graph.control.while_loop import WHILE
from mirrored.graph.subgraph import Subgraph, free_tensors
from mirrored.graph.tensor import Node, Tensor


def pruned(nodes: Sequence[Node], results: Iterable[Tensor]) -> list[Node]:
    """The nodes that the results or the stores need."""
    needed, live = set(results), []
    for node in reversed(nodes):
        if node.op in SINKS or not needed.isdisjoint(node.outputs):
            live.append(_with_needed_results(node, needed) if node.op.is_control_flow else node)
            needed.update(live[-1].inputs)
    return live[::-1]


def _with_needed_results(node: Node, needed: Collection[Tensor]) -> Node:
    carries = range(node.attrs.get("carries", 0))
    kept = {n for n, y in enumerate(node.outputs) if y in needed or (n == 0 and node.op is WHILE)}
    while True:  # a carry that nothing outside needs may still feed another
        bodies = [_with_results(body, sorted(kept)) for body in node.attrs["bodies"]]
        used = {n for body in bodies for n in _used_inputs(body)}
        if kept.issuperset(used.intersection(carries)):
            break
        kept |= used.intersection(carries)
    selector = set() if node.op is SCAN else {0}
    return _with_operands(node, bodies, sorted(used | kept.intersection(carries) | selector), sorted(kept))


def _with_results(body: Subgraph, numbers: Sequence[int]) -> Subgraph:
    results = [body.results[n] for n in numbers]
    return Subgraph(body.inputs, pruned(body.nodes, results), results)


def _used_inputs(body: Subgraph) -> list[int]:
    used = set(free_tensors(body.nodes, body.results))
    return [n for n, x in enumerate(body.inputs) if x in used]


def _with_operands(node: Node, bodies: Sequence[Subgraph], operands: Sequence[int], results: Sequence[int]) -> Node:
    attrs = node.attrs | {
        "bodies": tuple(Subgraph([b.inputs[n] for n in operands], b.nodes, b.results) for b in bodies)
    }
    start = 0
    for role in ("carries", "sequences"):
        if role in attrs:
            attrs[role] = sum(start <= n < start + node.attrs[role] for n in operands)
            start += node.attrs[role]
    return Node(node.op, tuple(node.inputs[n] for n in operands), tuple(node.outputs[n] for n in results), attrs)
