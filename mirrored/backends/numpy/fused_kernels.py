"""Evaluating a fused kernel, a cache-sized block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mirrored.backends.threads import in_parts
from mirrored.compiler.fused_kernels import FusedKernel
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES, widen_array
from mirrored.graph.tensor import Array, Shape

_BLOCK_ELEMENTS = 1 << 15
_BLOCKS_A_THREAD = 16


class _Block(NamedTuple):
    shape: Shape
    operands: list[Array]
    outputs: list[Array]


def bind_fused(
    operands: list[Array], outputs: list[Array], kernel: FusedKernel, literals: Sequence[float], shape: Shape
) -> Callable[[], None]:
    """A function that evaluates the kernel on these arrays."""
    evaluator, whole = _Evaluator(kernel, literals), _Block(shape, operands, outputs)
    blocks = [whole] if kernel.column_sums else _blocks(whole, kernel.axes)

    def run(part: slice) -> None:
        with np.errstate(all="ignore"):  # which is set for each thread
            for block in blocks[part]:
                evaluator.run(block)

    return lambda: in_parts(run, len(blocks), len(blocks) // _BLOCKS_A_THREAD)


def _blocks(whole: _Block, axes: tuple[int, ...]) -> list[_Block]:
    """Cut the work along its first long axis into blocks that fit in the cache, unless that axis is reduced."""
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
    def __init__(self, fused: FusedKernel, literals: Sequence[float]) -> None:
        self.fused = fused
        self.literals: dict[int, Array] = {}
        last_uses = {}
        for number, (op, args, dtype) in enumerate(fused.expressions):
            if op == "literal":
                self.literals[number] = widen_array(np.asarray(literals[args[0]]).astype(dtypes.to_numpy(dtype)))
            elif op != "operand":
                last_uses.update(dict.fromkeys(args, number))
        # Dropping a value at its last use lets the next one take its place in the cache.
        spent: list[list[int]] = [[] for _ in fused.expressions]
        for used, number in last_uses.items():
            if used not in fused.results:
                spent[number].append(used)
        expressions = list(enumerate(fused.expressions))
        self.operands = {number: args[0] for number, (op, args, _) in expressions if op == "operand"}
        # Looked up once, since on small tensors that would take longer than the arithmetic.
        self.steps = [
            (number, PRIMITIVES[op].evaluate, args, PRIMITIVES[op].is_reduction, dtypes.to_numpy(dtype), spent[number])
            for number, (op, args, dtype) in expressions
            if op not in ("literal", "operand")
        ]

    def run(self, block: _Block) -> None:
        values = self.literals | {number: widen_array(block.operands[at]) for number, at in self.operands.items()}
        for number, evaluate, args, is_reduction, dtype, spent in self.steps:
            assert evaluate
            if is_reduction:
                axes = tuple(range(self.fused.axes[0])) if number in self.fused.column_sums else self.fused.axes
                result = evaluate(np.broadcast_to(values[args[0]], block.shape), axes)
            else:
                result = evaluate(*map(values.__getitem__, args))
            is_ready = result.dtype is dtype and dtype.itemsize != 2
            values[number] = result if is_ready else widen_array(result.astype(dtype, copy=False))
            for used in spent:
                del values[used]
        results = [values[number] for number in self.fused.results]
        # A later result must not be a view of an operand that an earlier one overwrites.
        results[1:] = [result if result.base is None else result.copy() for result in results[1:]]
        for output, result in zip(block.outputs, results, strict=True):
            output[...] = result
