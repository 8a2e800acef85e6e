"""Elementwise primitives, reductions and products."""

from collections.abc import Callable
from functools import partial

from mirrored.exporting.builder import Builder
from mirrored.graph import dtypes
from mirrored.graph.tensor import Node

_CAPITALIZED = "add abs ceil cos erf exp equal floor greater less log relu round sigmoid sign sin sqrt tanh"
_ARITHMETIC = {name: name.capitalize() for name in _CAPITALIZED.split()} | {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}


def workable(dtype: str) -> str:
    """A dtype to compute in, since runtimes lack kernels for booleans and small integers. Casting back wraps alike."""
    return dtypes.accumulator(dtype)


def _arithmetic(op_type: str, b: Builder, node: Node, *operands: str, **options: int) -> str:
    dtype = node.inputs[0].dtype
    y = b.add(op_type, *(b.cast(x, dtype, workable(dtype)) for x in operands), **options)
    return y if op_type in _COMPARISONS else b.cast(y, workable(dtype), node.output.dtype)


def _logic(op_type: str, b: Builder, node: Node, *operands: str) -> str:
    return b.add(op_type, *operands)


def _where(b: Builder, node: Node, condition: str, *choices: str) -> str:
    dtype = node.output.dtype
    y = b.add("Where", condition, *(b.cast(x, dtype, workable(dtype)) for x in choices))
    return b.cast(y, workable(dtype), dtype)


def _reduction(op_type: str, b: Builder, node: Node, x: str) -> str:
    return b.add(op_type, x, b.constant(node.attrs["axes"]), keepdims=1)


def _matmul(b: Builder, node: Node, *operands: str) -> str:
    rank = node.output.ndim
    swapped, pairs = [*range(rank - 2), rank - 1, rank - 2], zip(operands, node.attrs["flip"], strict=True)
    return b.add("MatMul", *(b.transposed(x, swapped) if flip else x for x, flip in pairs))


def _native(b: Builder, node: Node, *operands: str) -> str:
    op_type, options = node.attrs["op_type"], node.attrs["options"]
    if op_type == "TopK":
        return b.add_many(op_type, operands, 2, **options)[1]
    return b.add(op_type, *operands) if op_type == "CumSum" else _arithmetic(op_type, b, node, *operands, **options)


RULES: dict[str, Callable[..., str]] = {
    **{name: partial(_arithmetic, op_type) for name, op_type in _ARITHMETIC.items()},
    **{name: partial(_logic, op_type) for name, op_type in _LOGIC.items()},
    **{name: partial(_reduction, f"Reduce{name.capitalize()}") for name in ("sum", "prod", "max", "min")},
    "where": _where,
    "cast": lambda b, node, x: b.cast(x, node.inputs[0].dtype, node.output.dtype),
    "matmul": _matmul,
    "native": _native,
}
