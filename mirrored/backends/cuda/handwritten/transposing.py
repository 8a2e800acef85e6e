"""Launches of `kernels/transpose.cu`."""

import math

from mirrored.backends.cuda.generated.geometry import Dim, geometry_of
from mirrored.backends.cuda.launches import THREADS, Address, KernelLaunch, blocks_for, linear_launch, pack, source_of
from mirrored.compiler.program import Instruction

_TILE = 64
_LEAST_SIZE = 8  # of the rows and the columns
_STACKING_AXES = 2


def transposition(instruction: Instruction, address: Address) -> KernelLaunch | None:
    """A launch for a fused instruction that only copies or casts a tensor, and changes which axis is contiguous."""
    ops = [expression.op for expression in instruction.attrs["kernel"].expressions[:3]]
    if ops not in (["operand"], ["operand", "cast"]) or len(instruction.outputs) > 1:
        return None
    (x,), (y,) = instruction.inputs, instruction.outputs
    if x.broadcast_strides[-1:] == y.broadcast_strides[-1:] == (1,):  # as in most copies
        return None
    geometry = geometry_of(instruction)
    dims = [dim for dim in (*geometry.kept, *geometry.reduced) if dim.size > 1]
    columns, rows = (next((dim for dim in dims if dim.strides[side] == 1), None) for side in (0, 1))
    stack = [dim for dim in dims if dim is not rows and dim is not columns]
    if not rows or not columns or rows is columns:
        return None
    if min(rows.size, columns.size) < _LEAST_SIZE or len(stack) > _STACKING_AXES:
        return None
    axes = [rows, columns, *stack, *[Dim(1, (0, 0))] * (_STACKING_AXES - len(stack))]
    strides = (rows.strides[0], columns.strides[1], *(stride for dim in stack for stride in dim.strides))
    vector = math.gcd(4, rows.size, columns.size, x.offset // x.itemsize, y.offset // y.itemsize, *strides)
    tiles = math.prod(dim.size for dim in stack) * blocks_for(rows.size, _TILE) * blocks_for(columns.size, _TILE)
    source = source_of("transpose.cu", In=x.dtype, Out=y.dtype, V=vector, TILE=_TILE, BLOCK=THREADS)
    args = pack(address(x), address(y), *(field for dim in axes for field in (dim.size, *dim.strides)))
    return linear_launch(source, "transpose", tiles, args)
