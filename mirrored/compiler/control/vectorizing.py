"""Doing one node of a scan's body for all the steps at once, on operands that are stacked along axis 0."""

import math
from collections.abc import Sequence

from mirrored.graph.elementwise import BROADCAST, broadcast
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.matmul import MATMUL
from mirrored.graph.shapes import RESHAPE, SLICE, is_barrier, reshape
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import emit


def for_all_steps(node: Node, operands: Sequence[Tensor], is_stacked: Sequence[bool]) -> Tensor | None:
    """The node's stacked results, or None if it has no rule here. Operands that are not stacked serve every step."""
    x, op, attrs = operands[is_stacked.index(True)], node.op, node.attrs
    shape = (len(x), *node.output.shape)
    if op.is_elementwise:
        operands = [_with_rank(y, len(shape)) if flag else y for y, flag in zip(operands, is_stacked, strict=True)]
        return broadcast(operands[0], shape) if op is BROADCAST else emit(op, operands, **attrs)
    if op.is_reduction:
        return emit(op, [x], axes=tuple(axis + 1 for axis in attrs["axes"]))
    if op is RESHAPE and not is_barrier(node):
        return reshape(x, shape)
    if op is SLICE:
        return emit(op, [x], ranges=(None, *attrs["ranges"]))
    if op is MATMUL and list(is_stacked) == [True, False] and x.ndim == 3 and not attrs["flip"][0]:
        return reshape(emit(op, [_as_rows(x), operands[1]], **attrs), shape)
    return None


def sums_over_rows(node: Node) -> bool:
    """Whether the node is a sum over its operands' rows, as the gradients of kernels and tables are."""
    if node.op is MATMUL:
        return node.output.ndim == 2 and node.attrs["flip"] == (True, False)
    return node.op is SCATTER_ADD and len(node.output) == 1


def summed_over_steps(node: Node, stacks: Sequence[Tensor]) -> Tensor:
    """The sum of the results of such a node: the same node, on the rows of all the steps."""
    if node.op is MATMUL:
        return emit(MATMUL, list(map(_as_rows, stacks)), **node.attrs)
    return emit(node.op, [reshape(x, (1, len(x) * x.shape[2], *x.shape[3:])) for x in stacks], **node.attrs)


def _with_rank(stack: Tensor, ndim: int) -> Tensor:
    return reshape(stack, (len(stack), *[1] * (ndim - stack.ndim), *stack.shape[1:]))


def _as_rows(stack: Tensor) -> Tensor:
    return reshape(stack, (math.prod(stack.shape[:-1]), stack.shape[-1]))
