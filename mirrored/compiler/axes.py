"""Along which axes a node can be split, by its primitive's partition rule."""

from mirrored.graph.primitive import Labels
from mirrored.graph.tensor import Node


def labels(node: Node) -> list[Labels]:
    """For each operand and then each result, a label for each axis, or None for an axis that cannot be split."""
    tensors, rule = [*node.inputs, *node.outputs], node.op.axes
    if rule is None:
        return [[None] * tensor.ndim for tensor in tensors]
    rows = rule.split() if isinstance(rule, str) else rule(*tensors, **node.attrs)
    return [
        [None if size == 1 or label == "-" else label for size, label in zip(tensor.shape, row, strict=True)]
        for tensor, row in zip(tensors, rows, strict=True)
    ]
