"""Giving elementwise work on both sides of a reshape one shape, so that it can fuse.

A dense layer computes on (batch * time, width) and its neighbours on (batch, time, width). Group normalization splits
the channels in two. Splitting an axis moves no data, so all such work is put in the finest of its shapes.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from operator import mul

from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.compiler.layouts import Layout, Sharded, Split, reshaped_split
from mirrored.compiler.primitives import STORE
from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.shapes import RESHAPE, TRANSPOSE, Splits, is_barrier, reshaping, splits_of
from mirrored.graph.tensor import Node, Shape, Tensor


def unify_shapes(graph: Graph) -> Graph:
    """Put each connected group of fusible nodes in the finest of its shapes."""
    targets = _targets(graph)
    return _Rewriter(graph, targets).run() if targets else graph


def _domain(node: Node) -> Tensor:
    """The tensor whose elements the node iterates over."""
    return node.inputs[0] if node.op.is_reduction else node.output


def _is_reshape(node: Node) -> bool:
    return node.op is RESHAPE and not is_barrier(node)


def _targets(graph: Graph) -> dict[Node, Splits]:
    """How to split the axes of each node that is not in the finest shape of its family."""
    targets = {}
    for family in _families(graph):
        shapes = {_domain(node).shape for node in family}
        if len(shapes) == 1 or (finest := _finest(shapes)) is None:
            continue
        splits = {shape: splits_of(shape, finest) for shape in shapes - {finest}}
        if all(_can_take(node, finest, graph) for node in family):
            targets.update({node: own for node in family if (own := splits.get(_domain(node).shape))})
    return targets


def _families(graph: Graph) -> Iterable[list[Node]]:
    """The fusible nodes, grouped by whether they are linked through full-size operands and reshapes."""
    parents: dict[Tensor, Tensor] = {}

    def root(x: Tensor) -> Tensor:
        while x in parents:
            parents[x] = parents.get(parents[x], parents[x])  # which shortens later walks
            x = parents[x]
        return x

    transposed = {node.output for node in graph.nodes if node.op is TRANSPOSE}
    members = []
    for node in graph.nodes:
        is_member = node.op.is_fusible and not (node.op is CAST and node.inputs[0] in transposed)  # a tiled copy
        if (is_member or _is_reshape(node)) and (domain := _domain(node)).size > 1:
            for x in node.inputs:
                if (not is_member or x.shape == domain.shape) and x.data is None and root(x) is not root(domain):
                    parents[root(domain)] = root(x)
            members += [node] * is_member
    families = defaultdict(list)
    for node in members:
        families[root(_domain(node))].append(node)
    return families.values()


def _finest(shapes: set[Shape]) -> Shape | None:
    """The shape that comes of splitting the axes of each of these, if there is one."""
    cuts = sorted({1, *(cut for shape in shapes for cut in accumulate(shape, mul))})
    return None if any(b % a for a, b in pairwise(cuts)) else tuple(b // a for a, b in pairwise(cuts))


def _can_take(node: Node, shape: Shape, graph: Graph) -> bool:
    """Whether the node can be put in this shape. A variable's update cannot, since it is done in place."""
    domain = _domain(node)
    layout = graph.layouts.get(domain)
    if node.op is STORE or isinstance(layout, Sharded):
        return False
    return not isinstance(layout, Split) or reshaped_split(domain.shape, layout, shape) is not None


class _Rewriter(GraphRewriter):
    def __init__(self, graph: Graph, targets: dict[Node, Splits]) -> None:
        super().__init__(graph)
        self.targets = targets
        self.sources: dict[Tensor, Tensor] = {}  # for each result of reshapes, what the first of them read
        self.reshaped: dict[tuple[Tensor, Shape], Tensor] = {}
        self.totals: dict[Tensor, Splits] = {}  # of rewritten reductions, and what follows from them

    def run(self) -> Graph:
        for node in self.graph.nodes:
            if _is_reshape(node):
                self.sources[node.output] = self.sources.get(node.inputs[0], node.inputs[0])
            if splits := self.targets.get(node) or self.splits_of_totals(node):
                self.add_split(node, splits)
            elif node.op.is_fusible:
                self.add_unsplit(node)
            else:
                self.nodes.append(node)
        return self.graph.with_nodes(self.nodes)

    def splits_of_totals(self, node: Node) -> Splits | None:
        """How to split a node that reads a rewritten reduction. It must follow, or it would leave that kernel."""
        if not node.op.is_elementwise or node.op is STORE or self.totals.keys().isdisjoint(node.inputs):
            return None
        splits = next((self.totals[x] for x in node.inputs if x in self.totals and x.shape == node.output.shape), None)
        if splits:
            self.totals[node.output] = splits
        return splits

    def add_unsplit(self, node: Node) -> None:
        """Add a node that keeps its shape. Where reshapes cancel, it reads their source directly."""
        if self.sources.keys().isdisjoint(node.inputs):
            self.nodes.append(node)
            return
        inputs = tuple(y if (y := self.sources.get(x, x)).shape == x.shape else x for x in node.inputs)
        self.nodes.append(Node(node.op, inputs, node.outputs, node.attrs))

    def add_split(self, node: Node, splits: Splits) -> None:
        y, attrs = node.output, dict(node.attrs)
        shape = _joined(_fitted(splits, y.shape))
        if node.op.is_reduction:
            starts = [0, *accumulate(map(len, splits))]
            attrs["axes"] = tuple(new for old in attrs["axes"] for new in range(starts[old], starts[old + 1]))
            self.totals[y] = _fitted(splits, y.shape)
        elif node.op is BROADCAST:
            attrs["shape"] = shape
        operands = [self.in_shape(x, splits) if x.ndim else x for x in node.inputs]
        split = self.graph.new_node(node.op, operands, self.layout_in(y, shape), **attrs)
        split.output.scope, self.sources[y] = y.scope, split.output
        self.nodes += [split, reshaping(split.output, y)]

    def in_shape(self, x: Tensor, splits: Splits) -> Tensor:
        """The operand, reshaped to broadcast against a domain with these splits."""
        source, shape = self.sources.get(x, x), _joined(_fitted(splits, x.shape))
        if source.shape == shape:
            return source
        if (source, shape) not in self.reshaped:
            if source.data is not None:  # it may be a literal, which is no operand
                self.reshaped[source, shape] = Tensor(shape, x.dtype, source.data.reshape(shape))
            else:
                self.reshaped[source, shape] = self.add(RESHAPE, [source], self.layout_in(x, shape), shape=shape)
        return self.reshaped[source, shape]

    def layout_in(self, x: Tensor, shape: Shape) -> Layout:
        layout = self.graph.layouts.get(x)
        return reshaped_split(x.shape, layout, shape) if isinstance(layout, Split) else layout


def _fitted(splits: Splits, shape: Shape) -> Splits:
    """The splits for a tensor of this shape, which broadcasts against the domain."""
    own = splits[len(splits) - len(shape) :]
    return tuple(sizes if size > 1 else (1,) * len(sizes) for size, sizes in zip(shape, own, strict=True))


def _joined(splits: Splits) -> Shape:
    return tuple(size for sizes in splits for size in sizes)
