"""A group of nodes that fusion has put in one kernel, and the "fused" node that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mirrored.compiler.fused_kernels import Expression, FusedKernel
from mirrored.compiler.inlining import ExpressionTree, is_literal
from mirrored.compiler.primitives import FUSED, STORE
from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.tensor import Node, Tensor


@dataclass(eq=False)
class FusionGroup:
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
    column_sums: set[Tensor] = field(default_factory=set)  # the exceptions, which reduce all the other axes
    ops: int = 0
    open: bool = True

    def add_reduction(self, node: Node) -> None:
        if self.reduction and crosses(self.reduction, node):
            if node.attrs["axes"] < self.reduction.attrs["axes"]:
                self.column_sums.add(node.output)
                return
            self.column_sums.update(self.totals)  # they came first
        self.reduction = node

    @property
    def totals(self) -> list[Tensor]:
        """The members that are smaller than the domain: reductions, and what follows from them."""
        return [y for y in self.members if self.domain is not None and y.shape != self.domain.shape]

    @property
    def reads_nothing_large(self) -> bool:
        size = self.domain.size if self.domain is not None else 0
        return size > 1 and not self.reduction and all(x.size < size for x in self.leaves)


def crosses(reduction: Node, node: Node) -> bool:
    """Whether both are reductions, over different axes."""
    return node.op.is_reduction and node.attrs["axes"] != reduction.attrs["axes"]


def fused_node(group: FusionGroup, inlined: Mapping[Tensor, Node], used: set[Tensor]) -> Node:
    """The "fused" node for a group. Its results are the members that are stored, or `used` by later nodes."""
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
    results, column_sums = (
        tuple(numbers[x] for x in outputs),
        tuple(sorted(map(numbers.__getitem__, group.column_sums))),
    )
    counting = tuple(n for n, x in enumerate(operands) if _counts(x))
    attrs = {
        "kernel": FusedKernel(tuple(expressions), results, axes, column_sums, counting),
        "literals": tuple(x.numpy().item() for x in literals),
        "domain": next(iter(group.members)) if group.domain is None else group.domain,
        "slots": slots,
        "specs": [(y.shape, y.dtype) for y in outputs],
    }
    return Node(FUSED, tuple(operands), outputs, attrs)


def recomputed_operands(group: FusionGroup, roots: dict[Tensor, ExpressionTree]) -> dict[Tensor, Node]:
    """The operands that are cheaper to recompute from others that the group reads, such as a ReLU's mask."""
    found = {}
    for y in group.leaves - group.members.keys():
        if y in roots and y.size > 1 and not roots[y].node.op.is_reduction and roots[y].is_cheaper_than_memory:
            large = {x for x in roots[y].leaves if x.size == y.size}
            if large and large <= group.leaves:
                found[y] = roots[y].node
    return found


def _counts(x: Tensor) -> bool:
    """Whether this is a constant 0, 1, 2 ..., which a kernel need not read."""
    return x.data is not None and x.data.dtype.kind == "i" and np.array_equal(x.data.ravel(), np.arange(x.size))
