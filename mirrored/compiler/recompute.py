"""Activation checkpointing: dropping activations after the forward pass, and making them again for the backward pass.

The forward pass is cut into segments where few bytes are live, such as between a transformer's blocks. Only what
crosses a cut is kept. Nodes are copied, and no Python runs again, so the copies read the same random keys and assign
no variable. Sums over the batch are kept too, so nothing is exchanged twice.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from mirrored.compiler.graph import Graph
from mirrored.compiler.policy import Recomputation
from mirrored.compiler.primitives import STORE
from mirrored.compiler.walks import ancestors
from mirrored.graph.reductions import SUM
from mirrored.graph.tensor import Node, Tensor


def recompute_activations(graph: Graph, choice: Recomputation) -> Graph:
    """Drop the activations that `choice` names, and recompute them in the backward pass."""
    lives = _Liveness(graph)
    if not lives.saved:
        return graph
    cuts = _cuts(lives)
    # The backward pass starts with the last segment, so dropping that would save nothing.
    cuts = cuts[: math.ceil(choice.share * len(cuts))]
    dropped = {
        y: node
        for node in graph.nodes[: cuts[-1]]
        if _can_repeat(node, choice.products)
        for y in node.outputs
        if node.op.is_view or not lives.crosses(y, cuts)
    }
    return graph.with_nodes([*graph.nodes[: lives.turn], *_Repeater(graph, dropped).run(graph.nodes[lives.turn :])])


def _can_repeat(node: Node, products: bool) -> bool:
    if node.op.is_collective or node.op.is_control_flow or node.op is STORE or node.op is SUM:
        return False
    return node.output.size > 1 and (products or not node.op.is_heavy)


class _Liveness:
    """The live ranges of the activations: the tensors that feed a heavy node, which weights' gradients do not."""

    def __init__(self, graph: Graph) -> None:
        self.bases: dict[Tensor, Tensor] = {}
        self.born: dict[Tensor, int] = {}
        self.uses: dict[Tensor, list[int]] = {}
        activations = _feeding_heavy_nodes(graph.nodes)
        for position, node in enumerate(graph.nodes):
            if node.op.is_view:
                self.bases[node.output] = self.bases.get(node.inputs[0], node.inputs[0])
                continue
            for base in (self.bases.get(x, x) for x in node.inputs):
                self.uses.get(base, []).append(position)
            for y in activations.intersection(node.outputs):
                self.born[y], self.uses[y] = position, [position]
        live = self.live_bytes(len(graph.nodes))
        self.turn = live.index(max(live))  # the position at which the forward pass turns into the backward pass
        heavy = {at: node for at, node in enumerate(graph.nodes) if node.op.is_heavy}
        self.last_cut = max((at for at in heavy if at < self.turn), default=0)  # the loss comes after it
        # Fusion never stores most of the tensors in between, so only these count as saved.
        stored = {self.bases.get(x, x) for node in heavy.values() for x in (*node.inputs, *node.outputs)}
        self.saved = [
            y for y, at in self.born.items() if y in stored and at < self.last_cut < self.turn <= self.uses[y][-1]
        ]

    def last_use_before(self, y: Tensor, end: int) -> int:
        return self.uses[y][bisect_right(self.uses[y], end - 1) - 1]

    def live_bytes(self, end: int) -> list[int]:
        """For each position up to `end`: the bytes that are made before it, and used from it on but before `end`."""
        changes = [0] * (end + 1)
        for y, position in self.born.items():
            if position < end:
                changes[position + 1] += y.nbytes
                changes[self.last_use_before(y, end) + 1] -= y.nbytes
        return list(accumulate(changes))

    def crosses(self, y: Tensor, cuts: Sequence[int]) -> bool:
        """Whether the forward pass uses `y` in a later segment than its own."""
        return y in self.born and bisect_right(cuts, self.born[y]) != bisect_right(
            cuts, self.last_use_before(y, self.turn)
        )


def _feeding_heavy_nodes(nodes: Sequence[Node]) -> set[Tensor]:
    wanted: set[Tensor] = set()
    for node in reversed(nodes):
        if node.op.is_heavy or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
    return wanted


def _cuts(lives: _Liveness) -> list[int]:
    """Positions between the segments. With S bytes saved and cuts of c, segments of sqrt(S c) need least in all."""
    crossing, made = lives.live_bytes(lives.turn), [0] * (lives.turn + 1)
    for y in lives.saved:
        made[lives.born[y] + 1] += y.nbytes
    saved_before = list(accumulate(made))

    def segmented(widths: Iterable[int]) -> list[int]:
        ordered = sorted(widths)
        segment, cuts, start = math.sqrt(saved_before[-1] * max(ordered[len(ordered) // 4], 1)), list[int](), 0
        while not cuts or (saved_before[-1] - start > 1.5 * segment and cuts[-1] < lives.last_cut):
            first, last = (min(bisect_right(saved_before, start + n * segment), lives.last_cut) for n in (0.5, 1.5))
            cuts.append(min(range(last, first - 1, -1), key=lambda at: crossing[at] or math.inf))
            start = saved_before[cuts[-1]]
        return cuts

    # Cuts are narrower than most places, and only a first try shows by how much.
    return segmented(crossing[at] for at in segmented(crossing[lives.born[y] + 1] for y in lives.saved))


class _Repeater:
    """Puts a copy of a dropped tensor's node just before the first node of the backward pass that needs it."""

    def __init__(self, graph: Graph, dropped: dict[Tensor, Node]) -> None:
        self.graph, self.dropped = graph, dropped
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.copies: dict[Tensor, Tensor] = {}

    def run(self, backward: Iterable[Node]) -> Iterator[Node]:
        for node in backward:
            # The gradient of a maximum looks for it among the operands, whose copies might round otherwise.
            wanted = set() if node.op.name == "equal" else {x for x in node.inputs if x in self.dropped}
            for original in ancestors(wanted, self._still_to_repeat, self.order):
                yield from self._repeat(original)
            inputs = tuple(self.copies[x] if x in wanted else x for x in node.inputs)
            yield Node(node.op, inputs, node.outputs, node.attrs)

    def _still_to_repeat(self, x: Tensor) -> Node | None:
        return None if x in self.copies else self.dropped.get(x)

    def _repeat(self, node: Node) -> Iterator[Node]:
        for x in node.inputs:
            if x not in self.copies and x.data is None and x not in self.graph.sources and x.size > 1:
                # Without it, fusion would move the copy up, to share a kernel with the forward pass.
                barrier = self.graph.new_barrier(x)
                self.copies[x] = barrier.output
                yield barrier
        copy = Node.of(node.op, (self.copies.get(x, x) for x in node.inputs), **node.attrs)
        for y, again in zip(node.outputs, copy.outputs, strict=True):
            self.copies[y], self.graph.layouts[again] = again, self.graph.layouts.get(y)
        yield copy
