"""Spreading a step over replicas so that it computes what it would on one.

Every tensor gets a layout, and "all_reduce", "all_gather" and "shard" nodes go wherever a layout must change.
All replicas run the resulting graph, each on its own rows.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from mirrored.compiler import accumulation, axes
from mirrored.compiler.control.partitioning import partition_control
from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.compiler.layouts import Layout, Own, Partial, Split, reshaped_split
from mirrored.compiler.primitives import ALL_GATHER, ALL_REDUCE, PER_REPLICA, RETURN, SHARD, STORE
from mirrored.graph import dtypes
from mirrored.graph.apart import LAID_LIKE, OWN_TOTAL
from mirrored.graph.elementwise import ADD, CAST, DIVIDE, MULTIPLY, SUBTRACT, UNIFORM
from mirrored.graph.reductions import ALL_FINITE, SUM
from mirrored.graph.shapes import CONCATENATE, RESHAPE, reshaping
from mirrored.graph.tensor import Node, Tensor

_RECOMPUTE_DEPTH = 32


def partition(
    graph: Graph, shards: tuple[range, ...], whole_outputs: bool = False, gathered: Collection[Tensor] = ()
) -> Graph:
    """Give every tensor a layout, and insert the collectives.

    Axis 0 of an input is the batch, unless it is a whole input. Nodes whose results are in `gathered` run on all rows.

    With `whole_outputs`, each replica ends with every row of the step's results, and not only its own.
    """
    layouts: dict[Tensor, Layout] = {}
    for x, slot in graph.sources.items():
        is_partial = slot.kind == "state" and slot.number in graph.accumulators
        is_batch = slot.kind == "input" and slot.number not in graph.whole_inputs
        layouts[x] = Split(0) if is_batch else Partial() if is_partial else None
    return Partitioner(replace(graph, layouts=layouts), shards, gathered, whole_outputs).run()


class Partitioner(GraphRewriter):
    """Propagates layouts through a graph in order, converting operands where a node needs another layout."""

    def __init__(
        self, graph: Graph, shards: tuple[range, ...], gathered: Collection[Tensor], whole_outputs: bool
    ) -> None:
        super().__init__(graph)
        self.whole_outputs = whole_outputs
        self.shards, self.batch, self.gathered = shards, shards[-1].stop, gathered
        self.layouts = graph.layouts
        self.producers: dict[Tensor, Node] = {}
        self.converted: dict[tuple[int, Layout], Tensor] = {}
        self.accumulating = accumulation.accumulating(graph)
        self.accumulated = {x for node in self.accumulating for x in node.inputs}
        self.can_wait = False  # whether only a weight's gradient needs what is being gathered
        self.returned: Sequence[Layout] | None = None  # in a body: the layouts that its first results must have

    def run(self) -> Graph:
        for node in self.graph.nodes:
            self.can_wait = node.output in self.gathered
            if node.op in (OWN_TOTAL, LAID_LIKE):
                self.keep_apart(node)
            elif node.op is ALL_FINITE and not self.accumulated.isdisjoint(node.inputs):
                inputs = tuple(x if x in self.accumulated else self.convert(x, None) for x in node.inputs)
                self.nodes += self.graph.checked_by_all(inputs, node.output)
            elif node.op.is_control_flow:
                self.place(*partition_control(node, [self.layouts.get(x) for x in node.inputs], self.partition_body))
            else:
                self.place(node, self.choose(node))
        return self.graph.with_nodes(self.nodes)

    def partition_body(self, body: Graph, inputs: Sequence[Layout], results: Sequence[Layout]) -> Graph:
        inner = Partitioner(replace(body, layouts=dict(zip(body.inputs, inputs, strict=True))), self.shards, (), False)
        inner.returned = results
        return inner.run()

    def keep_apart(self, node: Node) -> None:
        """Replace one of the primitives of `graph/apart.py`, which give each replica its own batch statistics."""
        x, layout = node.inputs[0], self.layouts.get(node.inputs[-1])
        if node.op is OWN_TOTAL and isinstance(layout, Partial):
            x, layout = self.weighted(x, [self.batch / len(rows) if rows else 0 for rows in self.shards], Own()), Own()
        elif isinstance(layout, Partial):
            layout = None
        self.place(reshaping(x, node.output), [layout, layout])

    def place(self, node: Node, layouts: list[Layout], depth: int = 0) -> None:
        """Add the node, with these layouts for its operands and then its results."""
        inputs = tuple(self.convert(x, layout, depth) for x, layout in zip(node.inputs, layouts, strict=False))
        self.layouts.update(zip(node.outputs, layouts[len(inputs) :], strict=True))
        self.nodes.append(Node(node.op, inputs, node.outputs, node.attrs))
        self.producers[node.output] = self.nodes[-1]

    def choose(self, node: Node) -> list[Layout]:
        """The layouts in which to run the node: those of its operands, and then of its results."""
        given = [self.layouts.get(x) for x in node.inputs]
        whole: list[Layout] = [None] * (len(node.inputs) + len(node.outputs))
        if node.output in self.gathered:
            return whole
        if node in self.accumulating:
            linear = accumulation.linear_operands(node)
            if node.op is STORE or any(given[index] == Partial() for index in linear):
                return [Partial() if index in linear or index == len(given) else None for index in range(len(whole))]
        if node.op is STORE:
            stays_split = node.attrs["slot"].kind == "output" and given == [Split(0)] and not self.whole_outputs
            return [Split(0)] * 2 if stays_split else whole
        if self.returned is not None and node.op is RETURN:
            return [*self.returned, *given[len(self.returned) :]] * 2
        if self.returned is not None and _scales_partial_sum(node, given):  # so a sum of means needs one exchange
            return [*given, Partial()]
        if self.stays_partial(node, given):
            return [*given, given[0]]
        if node.op is UNIFORM and node.output.shape[:1] == (self.batch,) and not any(given):
            return split_along(node, -node.output.ndim, Split(0))  # so that what the noise feeds is split too
        for index, layout in enumerate(given):
            if isinstance(layout, Split) and (layouts := self.follow(node, index, layout)):
                return layouts
        return [*whole[1:], Own()] if Own() in given else whole

    def stays_partial(self, node: Node, given: list[Layout]) -> bool:
        """Whether the node commutes with the all-reduce, which can then be postponed and merged with others."""
        if len(set(given)) != 1 or not isinstance(given[0], Partial):
            return False
        if any((id(x), None) in self.converted for x in node.inputs):
            return False
        if node.op is CAST:
            return node.output.dtype == dtypes.accumulator(node.inputs[0].dtype)
        linear = given[0].op == "sum" and node.output.dtype not in dtypes.HALF_PRECISION
        return node.op.is_view or (linear and node.op in (ADD, SUBTRACT, SUM))

    def follow(self, node: Node, index: int, split: Split) -> list[Layout] | None:
        """Layouts under which one operand stays split as it is, if the primitive allows that."""
        if node.op is RESHAPE:
            result = reshaped_split(node.inputs[0].shape, split, node.output.shape)
            return [split, result] if result else None
        if node.op is CONCATENATE and node.attrs["axis"] == split.axis:
            tensors, unit = (*node.inputs, node.output), self.batch * split.inner
            if any(x.shape[split.axis] % unit for x in tensors):
                return None
            return [Split(split.axis, x.shape[split.axis] // unit, split.inner) for x in tensors]
        label = axes.labels(node)[index][split.axis]
        return None if label is None else split_along(node, label, split)

    def convert(self, x: Tensor, wanted: Layout, depth: int = 0) -> Tensor:
        """`x` in the `wanted` layout. Each conversion is made only once."""
        layout = self.layouts.get(x)
        if layout == wanted or (layout == Own() and wanted is None):  # it stands in for a replicated value
            return x
        if wanted == Own():
            return self.convert(x, None)
        if (id(x), wanted) not in self.converted:
            if isinstance(wanted, Split):
                result = self.shard(self.convert(x, None), wanted, depth)
            elif isinstance(wanted, Partial):
                result = self.as_part(self.convert(x, None))
            else:
                result = self.gather(x, layout) if isinstance(layout, Split) else self.reduce(x, layout)
            self.converted[id(x), wanted] = result
        return self.converted[id(x), wanted]

    def as_part(self, x: Tensor) -> Tensor:
        """A replicated tensor as a partial sum: the first replica's term is `x`, and the others' are zero."""
        is_zero = x.data is not None and not x.data.any()
        return x if is_zero else self.weighted(x, [1] + [0] * (len(self.shards) - 1), Partial())

    def weighted(self, x: Tensor, factors: Sequence[float], layout: Layout) -> Tensor:
        """`x` times each replica's own factor."""
        factor = self.graph.new_node(PER_REPLICA, (), Own(), values=factors, dtype=x.dtype)
        self.nodes += [factor, self.graph.new_node(MULTIPLY, (x, factor.output), layout)]
        return self.nodes[-1].output

    def reduce(self, x: Tensor, layout: Layout) -> Tensor:
        assert isinstance(layout, Partial)
        if x.dtype in dtypes.HALF_PRECISION:
            total = self.reduce(self.add(CAST, [x], layout, dtype="float32"), layout)
            return self.add(CAST, [total], None, dtype=x.dtype)
        return self.add(ALL_REDUCE, [x], None, reduction=layout.op)

    def gather(self, x: Tensor, split: Split) -> Tensor:
        row = split.inner * math.prod(x.shape[split.axis + 1 :])
        shape = (math.prod(x.shape[: split.axis]) * split.outer, self.batch * row)
        rows = self.add(RESHAPE, [x], Split(1, 1, row), shape=shape)
        return self.add(RESHAPE, [self.add(ALL_GATHER, [rows], None, background=self.can_wait)], None, shape=x.shape)

    def shard(self, x: Tensor, split: Split, depth: int) -> Tensor:
        node = self.producers.get(x)
        if node and node.op.is_elementwise and depth < _RECOMPUTE_DEPTH:  # compute only the rows that are wanted
            local = Node(node.op, node.inputs, (Tensor(x.shape, x.dtype),), node.attrs)
            self.place(local, split_along(local, split.axis - x.ndim, split), depth + 1)
            return local.output
        if split.outer == 1:
            return self.add(SHARD, [x], split)
        shape = (*x.shape[: split.axis], split.outer, self.batch * split.inner, *x.shape[split.axis + 1 :])
        rows = self.add(SHARD, [self.add(RESHAPE, [x], None, shape=shape)], Split(split.axis + 1, 1, split.inner))
        return self.add(RESHAPE, [rows], split, shape=x.shape)


def _scales_partial_sum(node: Node, given: list[Layout]) -> bool:
    """Whether the node multiplies or divides a partial sum by a constant that is neither zero nor infinite."""
    orders = [[Partial(), None], [None, Partial()]][: {DIVIDE: 1, MULTIPLY: 2}.get(node.op, 0)]
    if given not in orders or node.output.dtype in dtypes.HALF_PRECISION:
        return False
    factor = node.inputs[given.index(None)]
    return factor.data is not None and factor.size == 1 and 0 < abs(float(factor)) < math.inf


def split_along(node: Node, label: object, like: Split) -> list[Layout]:
    """The layouts of the node's operands and results, if the axes with this label are split."""
    partial = Partial(node.op.name if node.op.is_reduction else "sum")
    return [
        Split(list(row).index(label), like.outer, like.inner)
        if label in row
        else None
        if i < len(node.inputs)
        else partial
        for i, row in enumerate(axes.labels(node))
    ]
