"""Which values of a scan's body to keep for the backward pass. It computes the others again."""

from collections.abc import Iterator, Mapping, Sequence

from mirrored.graph.apart import OWN_TOTAL
from mirrored.graph.elementwise import ADD
from mirrored.graph.primitive import Kind
from mirrored.graph.reductions import SUM
from mirrored.graph.subgraph import Subgraph, consumers_of
from mirrored.graph.tensor import Node, Tensor


def worth_saving(body: Subgraph, changing_inputs: int) -> list[Tensor]:
    """The costly results that differ from step to step. The compiler drops those that the backward pass never reads."""
    consumers = consumers_of(body.nodes)
    changing, saved = set(body.inputs[:changing_inputs]), list[Tensor]()
    for node in body.nodes:
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            # Not a maximum: its gradient looks for it among the recomputed operands, which may round otherwise.
            # Nor a sum of which each replica needs its own part: between two loops it would be completed.
            is_total = node.op is SUM and all(user.op is not OWN_TOTAL for user in _users(node.output, consumers))
            if node.op.kind in (Kind.LIBRARY, Kind.KERNEL, Kind.HOST) or is_total:
                saved += [*node.outputs, *_sums_in_place_of(node.output, consumers)]
    return list(dict.fromkeys(saved))


def _sums_in_place_of(y: Tensor, consumers: Mapping[Tensor, Sequence[Node]]) -> list[Tensor]:
    """If `y` is only ever added to something, such as a bias, the sums to save in place of both terms."""
    users = list(dict.fromkeys(_users(y, consumers)))
    is_enough = all(node.op is ADD for node in users) and sum(node.output.nbytes for node in users) <= y.nbytes
    return [node.output for node in users] if is_enough else []


def _users(x: Tensor, consumers: Mapping[Tensor, Sequence[Node]]) -> Iterator[Node]:
    """The nodes that compute something from `x`, or from views of it."""
    for node in consumers[x]:
        if not node.op.is_view and node.op.kind is not Kind.ALIAS:
            yield node
            continue
        for operand, result in zip(node.inputs, node.outputs, strict=False):
            if operand is x:
                yield from _users(result, consumers)
