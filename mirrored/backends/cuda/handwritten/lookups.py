"""Launches of `kernels/lookup.cu` and `kernels/scatter.cu`, and of fused kernels that read a row-sparse table."""

import math
from collections.abc import Iterator

from mirrored.backends.cuda import generated
from mirrored.backends.cuda.launches import (
    STRIDING_BLOCKS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    source_of,
)
from mirrored.compiler.program import Buffer, Instruction
from mirrored.compiler.sparse_rows import as_if_dense
from mirrored.graph import dtypes


def gather(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (table, indices), (y,) = instruction.inputs, instruction.outputs
    vector = math.gcd(y.shape[2], 16 // y.itemsize, 8)
    args = pack(*map(address, (table, indices, y)), *_sizes(y, indices, table.shape[1]))
    yield linear_launch(source_of("lookup.cu", T=y.dtype, V=vector), "gather", blocks_for(y.size // vector), args)


def scatter(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """The launches for "scatter_add", or for "sum_rows", which has a map of its rows as a second result."""
    (x, indices), (y, *row_map), size = instruction.inputs, instruction.outputs, instruction.attrs["size"]
    (tables, lookups, width), vector = x.shape, math.gcd(x.shape[2], 4)
    source = source_of("scatter.cu", T=x.dtype, Total=y.dtype, IS_FLOAT=int(dtypes.is_float(x.dtype)), V=vector)
    args = pack(*map(address, (x, indices, y)), address(*row_map) if row_map else 0, *_sizes(x, indices, size))
    zeroed, sums = 8 * (1 + tables * size), 8 * tables * min(size, lookups) * width
    mark = linear_launch(source, "scatter_mark", blocks_for(tables * lookups), args)
    yield mark._replace(scratch_bytes=zeroed, zeroes_scratch=True)
    striding = min(blocks_for(x.size // vector), STRIDING_BLOCKS)
    last = ("scatter_to_rows", max(y.size // vector, size)) if row_map else ("scatter_to_table", y.size // vector)
    for name, blocks in ("scatter_prepare", striding), ("scatter_add", striding), (last[0], blocks_for(last[1])):
        yield linear_launch(source, name, blocks, args)._replace(scratch_bytes=zeroed + sums)


def sparse_fused(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    work = generated.generate(as_if_dense(instruction), address)
    yield from generated.pointwise([work]) if isinstance(work, generated.Task) else work


def _sizes(rows: Buffer, indices: Buffer, size: int) -> tuple[int, ...]:
    return rows.shape[0], size, *rows.shape[1:], indices.shape[1] if indices.shape[0] > 1 else 0
