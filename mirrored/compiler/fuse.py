"""Grouping elementwise nodes and reductions into kernels, to make as few passes over memory as we can."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mirrored.compiler.fused_kernels import Expression, FusedKernel
from mirrored.compiler.graph import Graph
from mirrored.compiler.inlining import MOST_REPEATED_OPS, ExpressionTree, inline, is_literal
from mirrored.compiler.primitives import FUSED, RETURN, STORE
from mirrored.graph.control.recomputation import is_barrier
from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.tensor import Node, Tensor

_MOST_BUFFERS = 48
_MOST_OPS = 192
_LONGEST_ROW = 1 << 16  # that one block of threads should reduce and then go over again
_RECENT_READERS = 3


@dataclass(eq=False)
class _Group:
    """One instruction: a node that does not fuse, or expression trees over the shape of `domain`.

    While nothing outside uses its results a group is open, and moves down to each new member's position.
    Once it is closed, a new member must move up to it. Either way the order stays legal.
    """

    position: int
    domain: Tensor | None = None
    opaque: Node | None = None
    members: dict[Tensor, ExpressionTree] = field(default_factory=dict)
    leaves: set[Tensor] = field(default_factory=set)
    reduction: Node | None = None  # any one: they all have the same axes
    ops: int = 0
    open: bool = True


def fuse(graph: Graph) -> Graph:
    """Afterwards the nodes are "fused" ones, collectives, and primitives that have kernels of their own."""
    roots, inlined = inline(graph)
    graph = replace(graph, views={node.output: node for node in graph.nodes if node.op.is_view})
    grouper = _Grouper(graph)
    for position, node in enumerate(graph.nodes):
        if node.output in roots:
            grouper.add_tree(roots[node.output], position)
        elif not node.op.is_fusible and not node.op.is_view:
            grouper.add_opaque(node, position)
    groups = sorted(grouper.groups, key=lambda group: group.position)
    used: set[Tensor] = set()
    nodes = []
    for group in reversed(groups):
        node = group.opaque or _fused_node(group, ChainMap(_recomputed(group, roots), inlined), used)
        if node.outputs:
            used.update(map(graph.base, node.inputs))
            nodes.append(node)
    return replace(graph, nodes=nodes[::-1])


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups: list[_Group] = []
        self.makers: dict[Tensor, _Group] = {}
        self.readers: dict[Hashable, list[_Group]] = defaultdict(list)  # by `sharing_keys`
        self.in_body = bool(graph.nodes) and graph.nodes[-1].op is RETURN
        self.from_batch = {x for x, slot in graph.sources.items() if slot.kind == "input"}
        for node in graph.nodes:
            if not self.from_batch.isdisjoint(node.inputs):
                self.from_batch.update(node.outputs)

    def add_opaque(self, node: Node, position: int) -> None:
        self.groups.append(group := _Group(position, opaque=node))
        self.consume(node.inputs, group)
        self.makers.update(dict.fromkeys(node.outputs, group))

    def add_tree(self, tree: ExpressionTree, position: int) -> None:
        node = tree.node
        domain = node.inputs[0] if node.op.is_reduction else node.output
        group = next((g for g in self.candidates(tree, domain) if self.admits(g, tree, domain)), None)
        if group is None:
            self.groups.append(group := _Group(position, None if node.attrs.get("alone") else domain))
        if group.open:
            group.position = position
            if self.in_body:
                self.absorb_makers(group, tree)
        if node.op.is_reduction:
            group.reduction = node
        group.members[node.output] = tree
        group.leaves.update(tree.leaves)
        group.ops += tree.ops
        self.consume(tuple(tree.leaves), group)
        self.makers[node.output] = group
        for key in self.sharing_keys(tree, domain):
            if group not in self.readers[key][-1:]:
                self.readers[key].append(group)

    def absorb_makers(self, group: _Group, tree: ExpressionTree) -> None:
        """Join the other open groups that the tree reads. In a loop, launches cost more than arithmetic does."""
        viewed = {self.makers.get(self.graph.base(x)) for x in tree.leaves if x in self.graph.views}
        for other in dict.fromkeys(self.makers[x] for x in tree.leaves if x in self.makers):
            if other is not group and other not in viewed and self.can_join(group, other, tree):
                group.members = other.members | group.members
                group.leaves |= other.leaves
                group.ops += other.ops
                self.makers.update(dict.fromkeys(other.members, group))
                self.groups.remove(other)
                other.domain = None  # which admits nothing

    def can_join(self, group: _Group, other: _Group, tree: ExpressionTree) -> bool:
        if group.domain is None or other.domain is None or not other.open or not self.alike(group.domain, other.domain):
            return False
        buffers = len(group.leaves.union(other.leaves, group.members, other.members, tree.leaves))
        small = buffers < _MOST_BUFFERS and group.ops + other.ops + tree.ops <= _MOST_OPS
        return small and not (group.reduction or other.reduction or tree.node.op.is_reduction)

    def consume(self, tensors: tuple[Tensor, ...], consumer: _Group) -> None:
        for base in map(self.graph.base, tensors):
            if (maker := self.makers.get(base)) and maker is not consumer:
                maker.open = False

    def sharing_keys(self, tree: ExpressionTree, domain: Tensor) -> Sequence[Hashable]:
        """Groups gain from merging if they read the same large operand, or are so small that the launch is all."""
        if domain.size == 1:  # those that need no batch stay apart, so that they can start with the step
            return [(domain.shape, tree.node.output in self.from_batch)]
        return [self.shared_as(x) for x in tree.leaves if x.size == domain.size]

    def shared_as(self, x: Tensor) -> Tensor:
        """Its base, but not past a barrier: work that is recomputed must not move up into the forward pass."""
        while x in self.graph.views and not is_barrier(self.graph.views[x]):
            x = self.graph.views[x].inputs[0]
        return x

    def candidates(self, tree: ExpressionTree, domain: Tensor) -> Iterator[_Group]:
        if not tree.node.attrs.get("alone"):
            makers = {self.makers[x] for x in tree.leaves if x in self.makers}
            yield from sorted(makers, key=lambda group: -group.position)
            for key in self.sharing_keys(tree, domain):
                yield from self.readers[key][: -_RECENT_READERS - 1 : -1]

    def admits(self, group: _Group, tree: ExpressionTree, domain: Tensor) -> bool:
        buffers = len(group.leaves.union(tree.leaves, group.members))
        small = buffers < _MOST_BUFFERS and group.ops + tree.ops <= _MOST_OPS
        return small and self.fits(group, tree, domain) and self.is_ready(group, tree, domain)

    def fits(self, group: _Group, tree: ExpressionTree, domain: Tensor) -> bool:
        node, reduction = tree.node, group.reduction
        if group.domain is None:
            return False
        if reduction is None:
            return self.alike(domain, group.domain)
        if node.op.is_reduction and node.attrs["axes"] != reduction.attrs["axes"]:
            return False
        if not self.alike(domain, group.domain):
            return self.alike(domain, reduction.output)
        needs_totals = any(x in group.members and x.shape != domain.shape for x in tree.leaves)
        return not needs_totals or _reduces_short_rows(reduction)

    def alike(self, a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and self.graph.layouts.get(a) == self.graph.layouts.get(b)

    def is_ready(self, group: _Group, tree: ExpressionTree, domain: Tensor) -> bool:
        """Whether all that the tree reads is at hand inside the group."""
        y = tree.node.output
        is_total = group.reduction is not None and y.shape == group.reduction.output.shape
        costs_a_write = y.size > 1 and not tree.in_memory and y.size == domain.size and not is_total
        # Moving up would part it from its readers. And variables must change at the end, after theirs.
        if not group.open and (costs_a_write or tree.node.op is STORE):
            return False
        for x in tree.leaves:
            maker = self.makers.get(self.graph.base(x))
            if maker is group and x not in group.members:  # a view needs the whole tensor in memory
                return False
            if maker and not group.open and maker.position > group.position:
                return False
        return True


def _reduces_short_rows(reduction: Node) -> bool:
    shape, axes = reduction.inputs[0].shape, reduction.attrs["axes"]
    return axes[-1] == len(shape) - 1 and math.prod(shape[axis] for axis in axes) <= _LONGEST_ROW


def _recomputed(group: _Group, roots: dict[Tensor, ExpressionTree]) -> dict[Tensor, Node]:
    """Operands that follow cheaply from others that the group reads anyway, such as a ReLU's mask."""
    found = {}
    for y in group.leaves - group.members.keys():
        if y in roots and y.size > 1 and not roots[y].node.op.is_reduction and roots[y].ops <= MOST_REPEATED_OPS:
            large = {x for x in roots[y].leaves if x.size == y.size}
            if large and large <= group.leaves:
                found[y] = roots[y].node
    return found


def _fused_node(group: _Group, inlined: Mapping[Tensor, Node], used: set[Tensor]) -> Node:
    expressions: list[Expression] = []
    numbers: dict[Tensor, int] = {}
    operands: list[Tensor] = []
    literals: list[Tensor] = []

    def expression(x: Tensor) -> int:
        if x not in numbers:
            node = group.members[x].node if x in group.members else inlined.get(x)
            if node is None:
                op, pool = ("literal", literals) if is_literal(x) else ("operand", operands)
                expressions.append(Expression(op, (len(pool),), x.dtype))
                pool.append(x)
            else:
                args = tuple(map(expression, node.inputs))
                expressions.append(Expression((CAST if node.op in (STORE, BROADCAST) else node.op).name, args, x.dtype))
            numbers[x] = len(expressions) - 1
        return numbers[x]

    for member in group.members:
        expression(member)
    slots = {x: member.node.attrs["slot"] for x, member in group.members.items() if member.node.op is STORE}
    outputs = tuple(x for x in group.members if x in used or x in slots)
    axes = group.reduction.attrs["axes"] if group.reduction else ()
    attrs = {
        "kernel": FusedKernel(tuple(expressions), tuple(numbers[x] for x in outputs), axes),
        "literals": tuple(x.numpy().item() for x in literals),
        "domain": next(iter(group.members)) if group.domain is None else group.domain,
        "slots": slots,
        "specs": [(y.shape, y.dtype) for y in outputs],
    }
    return Node(FUSED, tuple(operands), outputs, attrs)
