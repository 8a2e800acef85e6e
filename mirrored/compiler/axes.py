"""Along which axes each primitive can be split, as labels in the manner of einsum.

Axes with one label must be split alike, and an axis labelled None cannot be split. Splitting a label that
a result lacks leaves that result partial.
"""

from collections.abc import Hashable, Sequence

from mirrored.compiler.graph import ELEMENTWISE, REDUCTIONS
from mirrored.graph.tensor import Node, Tensor

Labels = Sequence[Hashable]

# Operands, then results. "-" cannot be split.
_FIXED = {
    "gather": "b-d bm bmd",
    "scatter_add": "bmd bm b-d",
    "patches": "b--- b---",
    "conv": "b--- ---- b---",
    "conv_input_grad": "b--- ---- b---",
    "conv_filter_grad": "b--- b--- ----",
}
_ROW_BY_ROW = {"max_pool", "max_unpool", "pool_pick", "sum_pool", "sum_unpool", "attention", "attention_grad"}


def labels(node: Node) -> list[Labels]:
    """For each operand and then each result, a label for each axis."""
    tensors = [*node.inputs, *node.outputs]
    return [
        [None if size == 1 or label == "-" else label for size, label in zip(tensor.shape, row, strict=True)]
        for tensor, row in zip(tensors, _labels(node, tensors), strict=True)
    ]


def _labels(node: Node, tensors: list[Tensor]) -> Sequence[Labels]:
    op, attrs = node.op, node.attrs
    if op in ELEMENTWISE or op in REDUCTIONS:
        return [range(-tensor.ndim, 0) for tensor in tensors]
    if op in _FIXED:
        return _FIXED[op].split()
    if op in _ROW_BY_ROW:
        return ["b---"] * len(tensors)
    if op == "transpose":
        return [range(node.output.ndim), attrs["order"]]
    if op in ("slice", "pad"):
        changes = attrs["ranges" if op == "slice" else "places"]
        return [[axis if change is None else None for axis, change in enumerate(changes)]] * 2
    if op == "concatenate":
        return [[None if axis == attrs["axis"] else axis for axis in range(node.output.ndim)]] * len(tensors)
    if op == "matmul":
        stack, (flip_a, flip_b) = range(node.output.ndim - 2), attrs["flip"]
        return [[*stack, *axes] for axes in ("km" if flip_a else "mk", "nk" if flip_b else "kn", "mn")]
    return [[None] * tensor.ndim for tensor in tensors]
