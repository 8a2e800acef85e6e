"""Evaluating a fused formula, a cache-sized block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mirrored.backends.threads import in_parts
from mirrored.compiler.formula import Formula
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES, widen_array
from mirrored.graph.tensor import Array, Shape

_BLOCK_ELEMENTS = 1 << 15
_BLOCKS_A_THREAD = 16


class _Block(NamedTuple):
    shape: Shape
    operands: list[Array]
    outputs: list[Array]


def bind_formula(
    operands: list[Array], outputs: list[Array], formula: Formula, literals: Sequence[float], shape: Shape
) -> Callable[[], None]:
    evaluator, blocks = _Evaluator(formula, literals), _blocks(_Block(shape, operands, outputs), formula.axes)

    def run(part: slice) -> None:
        with np.errstate(all="ignore"):  # which is set for each thread
            for block in blocks[part]:
                evaluator.run(block)

    return lambda: in_parts(run, len(blocks), len(blocks) // _BLOCKS_A_THREAD)


def _blocks(whole: _Block, axes: tuple[int, ...]) -> list[_Block]:
    shape = whole.shape
    axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
    if axis is None or axis in axes or math.prod(shape) <= _BLOCK_ELEMENTS:
        return [whole]
    step = max(1, _BLOCK_ELEMENTS // math.prod(shape[axis + 1 :]))

    def part(array: Array, start: int) -> Array:
        own = axis - len(shape) + array.ndim
        broadcast = own < 0 or array.shape[own] == 1
        return array if broadcast else array[(slice(None),) * own + (slice(start, start + step),)]

    return [
        _Block(
            (*shape[:axis], min(step, shape[axis] - start), *shape[axis + 1 :]),
            [part(operand, start) for operand in whole.operands],
            [part(output, start) for output in whole.outputs],
        )
        for start in range(0, shape[axis], step)
    ]


class _Evaluator:
    def __init__(self, formula: Formula, literals: Sequence[float]) -> None:
        self.formula = formula
        self.literals: dict[int, Array] = {}
        last_uses = {}
        for number, (op, args, dtype) in enumerate(formula.terms):
            if op == "literal":
                self.literals[number] = _rounded(np.asarray(literals[args[0]]), dtype)
            elif op != "operand":
                last_uses.update(dict.fromkeys(args, number))
        # Dropping a value at its last use lets the next one take its place in the cache.
        self.spent: list[list[int]] = [[] for _ in formula.terms]
        for used, number in last_uses.items():
            if used not in formula.results:
                self.spent[number].append(used)

    def run(self, block: _Block) -> None:
        values = dict(self.literals)
        for number, (op, args, dtype) in enumerate(self.formula.terms):
            if op == "operand":
                values[number] = widen_array(block.operands[args[0]])
            elif op != "literal":
                primitive, operands = PRIMITIVES[op], [values[arg] for arg in args]
                assert primitive.evaluate
                if primitive.is_reduction:
                    result = primitive.evaluate(np.broadcast_to(operands[0], block.shape), self.formula.axes)
                else:
                    result = primitive.evaluate(*operands)
                values[number] = _rounded(result, dtype)
            for used in self.spent[number]:
                del values[used]
        results = [values[number] for number in self.formula.results]
        # A later result must not be a view of an operand that an earlier one overwrites.
        results[1:] = [result if result.base is None else result.copy() for result in results[1:]]
        for output, result in zip(block.outputs, results, strict=True):
            output[...] = result


def _rounded(value: Array, dtype: str) -> Array:
    """`value` as `dtype` would hold it, but with halves kept in float32."""
    value = value.astype(dtypes.to_numpy(dtype), copy=False)
    return value.astype(np.float32) if dtype in dtypes.HALVES else value
