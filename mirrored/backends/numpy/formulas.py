"""Evaluating a fused formula, a cache-sized block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrored.compiler.formula import Formula
from mirrored.graph import dtypes, evaluate
from mirrored.graph.tensor import Array, Shape

_BLOCK_ELEMENTS = 1 << 15


def bind_formula(
    operands: list[Array], outputs: list[Array], formula: Formula, literals: Sequence[float], shape: Shape
) -> Callable[[], None]:
    with np.errstate(over="ignore"):
        known = {
            number: _rounded(np.asarray(literals[term.args[0]]), term.dtype)
            for number, term in enumerate(formula.terms)
            if term.op == "literal"
        }
    blocks = _blocks(operands, outputs, formula, shape)

    def run() -> None:
        for block_shape, block_operands, block_outputs in blocks:
            values = _evaluate(formula, known, block_operands, block_shape)
            for output, number in zip(block_outputs, formula.results, strict=True):
                output[...] = values[number]

    return run


def _blocks(operands: list[Array], outputs: list[Array], formula: Formula, shape: Shape) -> list[Any]:
    axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
    if axis is None or axis in formula.axes:
        return [(shape, operands, outputs)]
    step = max(1, _BLOCK_ELEMENTS // math.prod(shape[axis + 1 :]))

    def part(array: Array, start: int) -> Array:
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        return array if array.shape[axis] == 1 else array[(slice(None),) * axis + (slice(start, start + step),)]

    return [
        (
            (*shape[:axis], min(step, shape[axis] - start), *shape[axis + 1 :]),
            [part(operand, start) for operand in operands],
            [part(output, start) for output in outputs],
        )
        for start in range(0, shape[axis], step)
    ]


def _evaluate(formula: Formula, known: dict[int, Array], operands: list[Array], shape: Shape) -> list[Array]:
    values: list[Array] = []
    for number, (op, args, dtype) in enumerate(formula.terms):
        if op == "operand":
            value = evaluate.widen(operands[args[0]])
        elif op == "literal":
            value = known[number]
        elif op in evaluate.REDUCTIONS:
            value = _rounded(evaluate.RULES[op](np.broadcast_to(values[args[0]], shape), formula.axes), dtype)
        else:
            value = _rounded(evaluate.ELEMENTWISE[op](*[values[arg] for arg in args]), dtype)
        # A result must not be a view of an operand that an earlier result overwrites.
        shared = len(formula.results) > 1 and number in formula.results and value.base is not None
        values.append(value.copy() if shared else value)
    return values


def _rounded(value: Array, dtype: str) -> Array:
    """`value` as `dtype` would hold it, but with halves kept in float32."""
    value = value.astype(dtypes.to_numpy(dtype), copy=False)
    return value.astype(np.float32) if dtype in dtypes.HALVES else value
