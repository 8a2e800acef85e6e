"""Joining a step's head to a tail that has been through the passes already. See `graph/handover.py`."""

from collections.abc import Collection
from dataclasses import replace

from mirrored.compiler.graph import Graph, stored_state
from mirrored.compiler.primitives import HAND_OVER, STORE
from mirrored.compiler.program import Slot
from mirrored.graph.shapes import reshaping
from mirrored.graph.tensor import Node


def state_slots(graph: Graph) -> frozenset[Slot]:
    """The slots of the variables that the graph reads. After the passes, their 16-bit copies are among them."""
    return frozenset(slot for slot in graph.sources.values() if slot.kind == "state")


def refreshing(tail: Graph, slots: Collection[Slot]) -> Graph:
    """The tail, with further stores that refresh the 16-bit copies among `slots`."""
    stores = {number: node for node in tail.nodes if (number := stored_state(node)) is not None}
    copies = [slot for slot in sorted(slots) if slot.number in stores and slot != stores[slot.number].attrs["slot"]]
    return replace(tail, nodes=[*tail.nodes, *(Node.of(STORE, stores[s.number].inputs, slot=s) for s in copies)])


def spliced(head: Graph, tail: Graph) -> Graph:
    """Join a fused head and tail. The tail's inputs become views of the head's tensors, so nothing is copied."""
    (last,) = (node for node in head.nodes if node.op is HAND_OVER)
    names = {y: reshaping(x, y) for x, y in zip(last.inputs, last.outputs, strict=True)}
    return replace(
        head,
        nodes=[*(node for node in head.nodes if node is not last), *tail.nodes],
        sources=head.sources | {x: slot for x, slot in tail.sources.items() if slot.kind == "state"},
        views=head.views | names | tail.views,
    )
