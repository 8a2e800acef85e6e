"""A group of nodes that fusion has put in one kernel, and the "fused" node that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from mirrored.compiler.fused_kernels import Expression, FusedKernel
from mirrored.compiler.inlining import ExpressionTree, is_literal
from mirrored.compiler.primitives import FUSED, STORE
from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.tensor import Node, Tensor

_Fields = tuple[str, tuple[int, ...], str]  # of an Expression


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


def fused_node(
    group: FusionGroup, roots: Mapping[Tensor, ExpressionTree], inlined: Mapping[Tensor, Node], used: set[Tensor]
) -> Node:
    """The "fused" node for a group. Its results are the members that are stored, or `used` by later nodes."""
    members = {y: tree.node for y, tree in group.members.items()}
    body = _KernelBody(_recomputed_operands(group, roots) | members, inlined)
    numbers = {y: body.number_of(y) for y in members}
    slots = {y: node.attrs["slot"] for y, node in members.items() if node.op is STORE}
    outputs = tuple(x for x in group.members if x in used or x in slots)
    axes = group.reduction.attrs["axes"] if group.reduction else ()
    results, column_sums = (
        tuple(numbers[x] for x in outputs),
        tuple(sorted(map(numbers.__getitem__, group.column_sums))),
    )
    counting = tuple(n for n, x in enumerate(body.operands) if _counts(x))
    attrs = {
        "kernel": _shared_kernel(tuple(body.expressions), results, axes, column_sums, counting),
        "literals": tuple(x.item() for x in body.literals),
        "domain": next(iter(group.members)) if group.domain is None else group.domain,
        "slots": slots,
        "specs": [(y.shape, y.dtype) for y in outputs],
    }
    return Node(FUSED, tuple(body.operands), outputs, attrs)


class _KernelBody:
    """Lists a kernel's expressions. It computes the tensors in `own` and in `inlined`, and reads any other."""

    def __init__(self, own: Mapping[Tensor, Node], inlined: Mapping[Tensor, Node]) -> None:
        self._own, self._inlined = own, inlined
        self._numbers: dict[Tensor, int] = {}
        self.expressions: list[_Fields] = []
        self.operands: list[Tensor] = []
        self.literals: list[Tensor] = []

    def number_of(self, x: Tensor) -> int:
        """The position of the expression for `x`, which is added if it is new."""
        if x not in self._numbers:
            if node := self._own.get(x) or self._inlined.get(x):
                op = (CAST if node.op in (STORE, BROADCAST) else node.op).name
                args = tuple(map(self.number_of, node.inputs))
            else:
                op, pool = ("literal", self.literals) if is_literal(x) else ("operand", self.operands)
                args = (len(pool),)
                pool.append(x)
            self._numbers[x] = len(self.expressions)
            self.expressions.append((op, args, x.dtype))
        return self._numbers[x]


@lru_cache(1024)
def _shared_kernel(expressions: tuple[_Fields, ...], *rest: tuple[int, ...]) -> FusedKernel:
    """One object for equal kernels, since a model's layers and a function's shapes have most of theirs in common."""
    return FusedKernel(tuple(map(Expression._make, expressions)), *rest)


def _recomputed_operands(group: FusionGroup, roots: Mapping[Tensor, ExpressionTree]) -> dict[Tensor, Node]:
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
