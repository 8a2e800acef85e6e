"""Compiling a training step for a new shape by reusing its tail, the optimizer's update. See `graph/handover.py`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from mirrored.compiler import splicing
from mirrored.compiler.graph import Graph
from mirrored.compiler.pipeline import lay_out, optimize
from mirrored.compiler.primitives import HAND_OVER
from mirrored.compiler.program import Program, Slot
from mirrored.compiler.recognition.trace import RecognizingTrace
from mirrored.devices.device import Placement
from mirrored.graph.handover import HeadTrace, Tail
from mirrored.graph.reductions import SUM
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import Trace
from mirrored.runtime.traced import Traced, as_graph

_MOST_TAILS = 4


@dataclass
class _RecognizingHeadTrace(HeadTrace, RecognizingTrace):
    pass


def has_tail(trace: Trace) -> bool:
    return isinstance(trace, HeadTrace) and trace.tail is not None


def graph_of(trace: Trace, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """As `as_graph`, but a head stores no variable: it ends by passing its values to the tail's inputs."""
    if not isinstance(trace, HeadTrace) or trace.tail is None or not trace.fits_tail:
        return as_graph(trace, inputs, outputs)
    storages = dict.fromkeys([*trace.tail.trace.versions, *trace.versions])  # so that both number them alike
    trace.versions = {s: trace.versions.get(s, [trace.placeholder(s.shape, s.dtype)])[:1] for s in storages}
    graph = as_graph(trace, inputs, outputs)
    return replace(graph, nodes=[*graph.nodes, Node(HAND_OVER, tuple(trace.handed), tuple(trace.tail.inputs))])


@dataclass
class _KeptTail:
    """A traced tail, and its optimized forms."""

    graph: Graph
    has_sums: bool
    optimized: dict[frozenset[Slot], Graph]  # by the slots that the head reads, which it must keep up to date


class Tails:
    """The cache of one function's tails."""

    def __init__(self) -> None:
        self._are_usable = True  # until a step turns out not to be a head and a tail
        self._known: dict[Hashable, Tail] = {}
        self._kept: dict[Tail, _KeptTail] = {}

    def suit(self, placement: Placement) -> bool:
        """Whether tails can be reused on this placement. With several replicas, passes fit the tail to its head."""
        is_alone = len(placement.devices) == placement.group.size == 1
        return self._are_usable and is_alone and placement.recompute is not True

    def new_trace(self) -> RecognizingTrace:
        return _RecognizingHeadTrace(known=self._known)

    def program(self, traced: Traced) -> Program | None:
        """The fastest program for a head and its tail, or None if the step must be compiled in one piece."""
        assert isinstance(traced.trace, HeadTrace)
        kept = self._kept_for(traced.trace)
        if kept is None or (kept.has_sums and _ends_elementwise(traced.trace)):
            self._are_usable = False
            return None
        where = traced.batch, traced.topology, traced.placement
        head = optimize(traced.graph, *where, traced.has_kernel)
        if (slots := splicing.state_slots(head)) not in kept.optimized:
            kept.optimized[slots] = optimize(splicing.refreshing(kept.graph, slots), *where, traced.has_kernel)
        return lay_out(splicing.spliced(head, kept.optimized[slots]), *where)

    def _kept_for(self, head: HeadTrace) -> _KeptTail | None:
        """The head's cached tail. None if it accumulates gradients, which would need an accumulate-only form too."""
        if (tail := head.tail) is None or not head.fits_tail or tail.trace.cycles or head.cycles:
            return None
        if not tail.is_complete and len(self._kept) < _MOST_TAILS:
            graph = as_graph(tail.trace, tail.inputs, [])
            self._kept[tail] = _KeptTail(graph, any(node.op is SUM for node in all_nodes(graph.nodes)), {})
            self._known[tail.stages[0].signature], tail.is_complete = tail, True
        return self._kept.get(tail)


def _ends_elementwise(head: HeadTrace) -> bool:
    """Whether some gradient is the result of an elementwise op.

    In a step of one piece, a sum over that gradient, as in clipping, may fuse with the op and add in another order. A
    run's bits would then depend on the order in which its shapes came.
    """
    return any(x.node is not None and x.node.op.is_elementwise and x.size > 1 for x in head.origins)
