"""Grouping elementwise nodes and reductions into kernels, to make as few passes over memory as we can."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from mirrored.compiler.fusion_groups import FusionGroup, crosses, fused_node
from mirrored.compiler.graph import Graph
from mirrored.compiler.inlining import ExpressionTree, inline
from mirrored.compiler.layouts import Sharded, Split
from mirrored.compiler.primitives import RETURN, STORE
from mirrored.graph.reductions import SUM
from mirrored.graph.shapes import is_barrier
from mirrored.graph.tensor import Node, Tensor

_MOST_BUFFERS = 48
_MOST_OPS = 192
_LONGEST_ROW = 1 << 16  # that one thread block may reduce and then read a second time
_LONGEST_SUMMED_ROW = 4096  # for which a kernel can also keep each column's sum in registers
_LEAST_SUMMED_ELEMENTS = 1 << 20  # below this, joining the blocks' sums takes as long as a pass of their own
_MOST_COLUMN_SUMS = 4
_RECENT_READERS = 3


def fuse(graph: Graph, sums_columns: bool = False) -> Graph:
    """Group the fusible nodes. What remains is "fused" nodes, collectives, and primitives with their own kernels.

    With `sums_columns`, a kernel that reduces rows may also sum down its columns, as the gradient of layer
    normalization does for its weights. That saves a GPU a pass, but would keep NumPy from working block by block.
    """
    roots, inlined = inline(graph)
    graph = replace(graph, views={node.output: node for node in graph.nodes if node.op.is_view})
    grouper = _Grouper(graph, sums_columns)
    for position, node in enumerate(graph.nodes):
        if node.output in roots:
            grouper.add_tree(roots[node.output], position)
        elif not node.op.is_fusible and not node.op.is_view:
            grouper.add_opaque(node, position)
    groups = sorted(grouper.groups, key=lambda group: group.position)
    used: set[Tensor] = set()
    nodes = []
    for group in reversed(groups):
        node = group.opaque or fused_node(group, roots, inlined, used)
        if node.outputs:
            used.update(map(graph.base, node.inputs))
            nodes.append(node)
    return replace(graph, nodes=nodes[::-1])


class _Grouper:
    """Puts each node, in order, in an existing group that admits it, or else in a new one."""

    def __init__(self, graph: Graph, sums_columns: bool) -> None:
        self.graph, self.sums_columns = graph, sums_columns
        self.groups: list[FusionGroup] = []
        self.makers: dict[Tensor, FusionGroup] = {}
        self.readers: dict[Hashable, list[FusionGroup]] = defaultdict(list)  # by `sharing_keys`
        self.in_body = bool(graph.nodes) and graph.nodes[-1].op is RETURN
        self.from_batch = {x for x, slot in graph.sources.items() if slot.kind == "input"}
        for node in graph.nodes:
            if not self.from_batch.isdisjoint(node.inputs):
                self.from_batch.update(node.outputs)

    def add_opaque(self, node: Node, position: int) -> None:
        self.groups.append(group := FusionGroup(position, opaque=node))
        self.consume(node.inputs, group)
        self.makers.update(dict.fromkeys(node.outputs, group))

    def add_tree(self, tree: ExpressionTree, position: int) -> None:
        node = tree.node
        domain = node.inputs[0] if node.op.is_reduction else node.output
        group = next((g for g in self.candidates(tree, domain) if self.admits(g, tree, domain)), None)
        if group is None:
            self.groups.append(group := FusionGroup(position, None if node.attrs.get("alone") else domain))
        if group.open:
            group.position = position
            if self.in_body or domain.size > 1:
                self.absorb_makers(group, tree)
        if node.op.is_reduction:
            group.add_reduction(node)
        group.members[node.output] = tree
        group.leaves.update(tree.leaves)
        group.ops += tree.ops
        self.consume(tuple(tree.leaves), group)
        self.makers[node.output] = group
        for key in self.sharing_keys(tree, domain):
            if group not in self.readers[key][-1:]:
                self.readers[key].append(group)

    def absorb_makers(self, group: FusionGroup, tree: ExpressionTree) -> None:
        """Merge into `group` other open groups that the tree reads.

        Those that read nothing large, such as a dropout mask's, gain nothing from a kernel of their own. In a loop no
        pointwise group does, since launches there cost more than arithmetic.
        """
        viewed = {self.makers.get(self.graph.base(x)) for x in tree.leaves if x in self.graph.views}
        for other in dict.fromkeys(self.makers[x] for x in tree.leaves if x in self.makers):
            if other is not group and other not in viewed and self.can_join(group, other, tree):
                group.members = other.members | group.members
                group.leaves |= other.leaves
                group.ops += other.ops
                self.makers.update(dict.fromkeys(other.members, group))
                self.groups.remove(other)
                other.domain = None  # which admits nothing

    def can_join(self, group: FusionGroup, other: FusionGroup, tree: ExpressionTree) -> bool:
        if group.domain is None or other.domain is None or not other.open or not self.alike(group.domain, other.domain):
            return False
        buffers = len(group.leaves.union(other.leaves, group.members, other.members, tree.leaves))
        small = buffers < _MOST_BUFFERS and group.ops + other.ops + tree.ops <= _MOST_OPS
        is_pointwise = not (group.reduction or other.reduction or tree.node.op.is_reduction)
        return small and (other.reads_nothing_large or (self.in_body and is_pointwise))

    def consume(self, tensors: tuple[Tensor, ...], consumer: FusionGroup) -> None:
        """Close the other groups that produce these tensors."""
        for base in map(self.graph.base, tensors):
            if (maker := self.makers.get(base)) and maker is not consumer:
                maker.open = False

    def sharing_keys(self, tree: ExpressionTree, domain: Tensor) -> Sequence[Hashable]:
        """Keys shared by groups that gain from merging: they read one large operand, or only their launch costs."""
        if domain.size == 1:  # those that need no batch stay apart, so that they can start with the step
            return [(domain.shape, tree.node.output in self.from_batch)]
        return [self.shared_as(x) for x in tree.leaves if x.size == domain.size]

    def shared_as(self, x: Tensor) -> Tensor:
        """The tensor that `x` is a view of, but not past a barrier: recomputation must stay in the backward pass."""
        while x in self.graph.views and not is_barrier(self.graph.views[x]):
            x = self.graph.views[x].inputs[0]
        return x

    def candidates(self, tree: ExpressionTree, domain: Tensor) -> Iterator[FusionGroup]:
        """The groups that the tree might join, best first."""
        if not tree.node.attrs.get("alone"):
            makers = {self.makers[x] for x in tree.leaves if x in self.makers}
            yield from sorted(makers, key=lambda group: (group.reads_nothing_large, -group.position))
            for key in self.sharing_keys(tree, domain):
                yield from self.readers[key][: -_RECENT_READERS - 1 : -1]

    def admits(self, group: FusionGroup, tree: ExpressionTree, domain: Tensor) -> bool:
        buffers = len(group.leaves.union(tree.leaves, group.members))
        small = buffers < _MOST_BUFFERS and group.ops + tree.ops <= _MOST_OPS
        return small and self.fits(group, tree, domain) and self.is_ready(group, tree, domain)

    def fits(self, group: FusionGroup, tree: ExpressionTree, domain: Tensor) -> bool:
        """Whether the tree's shape and reduction agree with those of the group's kernel."""
        node, reduction = tree.node, group.reduction
        if group.domain is None:
            return False
        if reduction is None:
            return self.alike(domain, group.domain)
        if crosses(reduction, node):
            return self.sums_columns and self.alike(domain, group.domain) and self.can_cross(group, reduction, tree)
        if not self.alike(domain, group.domain):
            return self.alike(domain, reduction.output)
        needs_totals = any(x in group.members and x.shape != domain.shape for x in tree.leaves)
        return not needs_totals or _reduces_short_rows(reduction)

    def can_cross(self, group: FusionGroup, reduction: Node, tree: ExpressionTree) -> bool:
        """Whether one kernel can do both a reduction along the rows and sums down the columns, in either order."""
        if tree.node.attrs["axes"] < reduction.attrs["axes"]:
            rows, sums, count = reduction, [tree.node], len(group.column_sums) + 1
        elif group.open and not group.column_sums and tree.leaves.keys().isdisjoint(group.totals):
            rows, sums, count = tree.node, [group.members[y].node for y in group.totals], len(group.totals)
        else:
            return False
        has_whole_rows = not isinstance(self.graph.layouts.get(sums[0].output), Split | Sharded)
        return has_whole_rows and count <= _MOST_COLUMN_SUMS and all(_sums_columns_of(rows, node) for node in sums)

    def alike(self, a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and self.graph.layouts.get(a) == self.graph.layouts.get(b)

    def is_ready(self, group: FusionGroup, tree: ExpressionTree, domain: Tensor) -> bool:
        """Whether all that the tree reads is available inside the group."""
        y = tree.node.output
        is_total = group.reduction is not None and y.shape == group.reduction.output.shape
        costs_a_write = y.size > 1 and not tree.in_memory and y.size == domain.size and not is_total
        # Moving up would separate it from its readers. And a variable must be stored last, after its readers.
        if not group.open and (costs_a_write or tree.node.op is STORE):
            return False
        for x in tree.leaves:
            maker = self.makers.get(self.graph.base(x))
            # A view needs the whole tensor in memory, and a column's sum is known only at the end.
            if maker is group and (x not in group.members or x in group.column_sums):
                return False
            if maker and not group.open and maker.position > group.position:
                return False
        return True


def _reduces_short_rows(reduction: Node) -> bool:
    shape, axes = reduction.inputs[0].shape, reduction.attrs["axes"]
    return axes[-1] == len(shape) - 1 and math.prod(shape[axis] for axis in axes) <= _LONGEST_ROW


def _sums_columns_of(rows: Node, node: Node) -> bool:
    """Whether `rows` reduces short rows of a large matrix, and `node` sums over all the rows."""
    x, axes = rows.inputs[0], rows.attrs["axes"]
    leading = tuple(axis for axis in range(axes[0]) if x.shape[axis] != 1)
    is_matrix = node.attrs.get("axes") == leading and rows.output.size * node.output.size == x.size
    is_sized = node.output.size <= _LONGEST_SUMMED_ROW and x.size >= _LEAST_SUMMED_ELEMENTS
    return node.op is SUM and x.dtype == "float32" == node.output.dtype and is_matrix and is_sized
