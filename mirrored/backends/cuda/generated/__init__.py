"""Generated kernels for fused instructions. This module makes their launches: the arguments, grid and block."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mirrored.backends.cuda.generated import codegen, short_rows
from mirrored.backends.cuda.generated.codegen import MOST_THREADS
from mirrored.backends.cuda.generated.geometry import LARGE, Geometry, geometry_of
from mirrored.backends.cuda.generated.source_writer import Access, Signature
from mirrored.backends.cuda.launches import (
    BUSY_BLOCKS,
    THREADS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    power_of_two,
)
from mirrored.compiler.fused_kernels import FusedKernel
from mirrored.compiler.program import ALIGNMENT, Buffer, Instruction, Slot, StreamId
from mirrored.compiler.sparse_rows import SPARSE_SLOT
from mirrored.graph import dtypes
from mirrored.graph.tensor import Shape

_PARAMETER_BYTES = 4000
_MOST_TASKS = 24
_PARTS_A_LANE = 8  # the most totals of other blocks that a thread of a reduction's last block joins
_SECTOR_ELEMENTS = 16  # 16-bit floats in the 32 bytes that memory moves at a time
_WALKING_BLOCKS = 32 * BUSY_BLOCKS
_SMALL_BLOCK = 128  # for kernels whose blocks have little to share
_MOST_VECTORS = 4  # of a short row, in one lane
_ROW_BYTES = 128  # the registers that a lane may use for its part of a row
_LEAST_ROW_BYTES = 16  # the loads that a lane should have in flight
# For kernels that go down columns: about how many columns a block has, and how many threads.
_SUMMING_BLOCK, _WALKING_BLOCK = (16, MOST_THREADS), (64, _SMALL_BLOCK)
_JOINING_BLOCK = (4, 64)  # vectors of columns, and the threads that share each one's parts


class Task(NamedTuple):
    """A pointwise kernel on particular buffers."""

    signature: Signature
    blocks: int
    args: bytes


def generate(instruction: Instruction, address: Address) -> list[KernelLaunch] | Task:
    """The launches for a fused instruction or, if it is pointwise, a task that can share a launch with others."""
    attrs, inputs, outputs = instruction.attrs, *(_anywhere(own) for own in (instruction.inputs, instruction.outputs))
    form = _form(attrs["kernel"], attrs["shape"], inputs, outputs)
    args = _arguments(instruction, form, address)
    if isinstance(form.work, Task):
        return Task(form.work.signature, form.work.blocks, args)
    return [launch._replace(args=launch.args + args) for launch in form.work]


class _Form(NamedTuple):
    """What a kernel's launches are, whatever the addresses of its buffers and the values of its literals."""

    work: list[KernelLaunch] | Task  # with only the arguments that come before `kept`
    sizes: list[int]
    strides: list[list[int]]  # for each buffer, those that are arguments
    literals: list[tuple[int, np.dtype[Any]]]  # their numbers and dtypes


_Views = tuple[tuple[str, int, Shape, Shape, str], ...]


def _anywhere(buffers: tuple[Buffer, ...]) -> _Views:
    """What the kernel depends on in these buffers, without their place in memory, as a cache key."""
    return tuple([(b.slot.kind, b.offset % ALIGNMENT, b.shape, b.strides, b.dtype) for b in buffers])


@lru_cache(1024)
def _form(fused: FusedKernel, shape: Shape, *groups: _Views) -> _Form:
    """The form of a kernel. It is cached, since replicas, layers and steps have many shapes in common."""
    inputs, outputs = (tuple(Buffer(0, Slot(view[0]), *view[1:]) for view in views) for views in groups)
    instruction = Instruction("fused", StreamId(0), inputs, outputs, {"kernel": fused, "shape": shape})
    geometry = geometry_of(instruction)
    signature, dims = _signature(instruction, geometry), (*geometry.kept, *geometry.reduced)
    return _Form(
        (_short_rows(geometry, signature) or [_reduction(geometry, signature)])
        if geometry.has_lanes(instruction)
        else _task(geometry, signature),
        [*geometry.counts(), geometry.tail, *(dim.size for dim in (*geometry.kept[1:], *geometry.reduced[1:]))],
        [[stride for stride in own if stride not in (0, 1)] for own in zip(*(d.strides for d in dims), strict=True)],
        [(each.args[0], dtypes.to_numpy(each.dtype)) for each in fused.expressions if each.op == "literal"],
    )


def _task(geometry: Geometry, signature: Signature) -> Task:
    blocks = blocks_for(geometry.counts()[0])
    if blocks > 16 * BUSY_BLOCKS:  # each thread takes several vectors, and pays for its arguments once
        blocks = blocks_for(blocks, 4)
    return Task(signature, blocks, b"")


def pointwise(tasks: Sequence[Task]) -> Iterator[KernelLaunch]:
    """As few launches as will hold these independent tasks, which have one signature."""
    size = len(tasks[0].args) + 16
    capacity = 1 if len(tasks) == 1 else max(1, min(_MOST_TASKS, _PARAMETER_BYTES // size))
    source = codegen.pointwise_source(tasks[0].signature, capacity)
    name = codegen.kernel_name(tasks[0].signature, has_lanes=False)
    for start in range(0, len(tasks), capacity):
        args, blocks = b"", 0
        for task in tasks[start : start + capacity]:
            args += pack(blocks, task.blocks) + task.args
            blocks += task.blocks
        unused = pack(blocks).ljust(size, b"\0") * (capacity - len(args) // size)
        yield linear_launch(source, name, blocks, args + unused)


def _reduction(geometry: Geometry, signature: Signature) -> KernelLaunch:
    """The launch of a kernel that loops along its reduced axes."""
    kept, reduced = geometry.counts()
    totals = sum(expression.is_reduction for expression in signature.fused.expressions) * kept * geometry.vector
    shape = _SUMMING_BLOCK if totals else _WALKING_BLOCK
    lanes, others = (
        _row_block(reduced) if geometry.along_rows else _column_block(kept, reduced, geometry.vector, *shape)
    )
    blocks, splits = blocks_for(kept, others), 1
    if not totals:  # a thread walks several rows, but not if that would leave processors idle
        filling = min(BUSY_BLOCKS // blocks, reduced // lanes)
        splits = max(1, filling, min(_WALKING_BLOCKS // blocks, reduced // (8 * lanes)))
    elif codegen.passes_over_data(signature) == 1:
        splits = max(1, min(BUSY_BLOCKS // blocks, reduced // (8 * lanes), _PARTS_A_LANE * lanes))
    block = (lanes, others) if geometry.along_rows else (others, lanes)
    return KernelLaunch(
        codegen.reduction_source(_for_block(signature, geometry, block) if totals else signature),
        codegen.kernel_name(signature, has_lanes=True),
        (blocks, splits),
        block,
        pack(0, 0),
        scratch_bytes=8 * totals * splits if splits > 1 else 0,
    )


def _short_rows(geometry: Geometry, signature: Signature) -> list[KernelLaunch]:
    """The launches that keep each row in a block's registers, or none if a row does not fit there."""
    (rows, length), sums = geometry.counts(), len(signature.fused.column_sums)
    vector_bytes = max(short_rows.streamed_bytes(signature), 4)
    fitting = max(1, min(_MOST_VECTORS, _ROW_BYTES // vector_bytes))
    if not sums and (not geometry.along_rows or geometry.tail or length > fitting * MOST_THREADS):
        return []
    lanes = blocks_for(length, 1 if sums else blocks_for(_LEAST_ROW_BYTES, vector_bytes))
    lanes = min(MOST_THREADS, power_of_two(lanes) if lanes <= 32 else blocks_for(lanes, 32) * 32)
    block = lanes, max(1, (MOST_THREADS if sums else _SMALL_BLOCK) // lanes)
    blocks = min(blocks_for(rows, block[1]), BUSY_BLOCKS) if sums else blocks_for(rows, block[1])
    source = short_rows.short_rows_source(_for_block(signature, geometry, block), blocks_for(length, lanes))
    name, scratch_bytes = codegen.kernel_name(signature, has_lanes=True), 4 * sums * blocks * length * geometry.vector
    launch = KernelLaunch(source, name, (blocks, 1), block, pack(0, blocks), scratch_bytes)
    grid = blocks_for(length, _JOINING_BLOCK[0]), sums
    return (
        [launch, launch._replace(name=short_rows.JOINING_KERNEL, grid=grid, block=_JOINING_BLOCK)] if sums else [launch]
    )


def _for_block(signature: Signature, geometry: Geometry, block: tuple[int, int]) -> Signature:
    """A large reduction is worth compiling for its own block. Small ones share a kernel."""
    return signature._replace(block=block) if math.prod(geometry.counts()) * geometry.vector >= LARGE else signature


def _row_block(reduced: int) -> tuple[int, int]:
    """Threads along a row, and rows a block. Within a warp, lanes need no shared memory."""
    lanes = min(MOST_THREADS, max(min(32, power_of_two(reduced)), power_of_two(blocks_for(reduced, 4))))
    return lanes, max(1, THREADS // lanes)


def _column_block(kept: int, reduced: int, vector: int, wanted: int, threads: int) -> tuple[int, int]:
    """Threads down a column, and columns a block: near the `wanted` number, with as few idle ones as can be."""
    step = max(1, _SECTOR_ELEMENTS // vector)
    widths = range(max(step, wanted // 2), 2 * wanted + 1, step)
    columns = min(widths, key=lambda width: (blocks_for(kept, width) * width, abs(width - wanted)))
    if kept <= widths[0]:
        columns = kept if kept > 8 else power_of_two(kept)
    lanes = max(1, min(threads // columns, power_of_two(blocks_for(reduced, 4))))
    return max(32 // columns, lanes), columns


def _buffers(instruction: Instruction) -> tuple[Buffer, ...]:
    return *instruction.inputs, *instruction.outputs


def _signature(instruction: Instruction, geometry: Geometry) -> Signature:
    def known(stride: int) -> int | None:
        return stride if stride in (0, 1) else None

    accesses = tuple(
        Access(
            buffer.dtype,
            tuple(known(dim.strides[n]) for dim in geometry.kept),
            tuple(known(dim.strides[n]) for dim in geometry.reduced),
            geometry.is_packed(n, buffer),
            n >= len(instruction.inputs) and buffer.shape == instruction.attrs["shape"],
            buffer.slot.kind == SPARSE_SLOT,
        )
        for n, buffer in enumerate(_buffers(instruction))
    )
    extents = [(stop - start) // b.itemsize for b in _buffers(instruction) for start, stop in [b.span()]]
    index = "int32" if max(*extents, math.prod(instruction.attrs["shape"])) < 2**31 else "int64"
    return Signature(
        instruction.attrs["kernel"], accesses, geometry.along_rows, geometry.vector, index, geometry.tail > 0
    )


def _arguments(instruction: Instruction, form: _Form, address: Address) -> bytes:
    """The fields of the kernel's `Args` from `kept` on."""
    fields, values = list(form.sizes), instruction.attrs["literals"]
    for buffer, strides in zip(_buffers(instruction), form.strides, strict=True):
        fields += _sparse_fields(instruction, buffer, address) if buffer.slot.kind == SPARSE_SLOT else [address(buffer)]
        fields += strides
    literals = [np.array(values[number], dtype).tobytes().ljust(8, b"\0") for number, dtype in form.literals]
    return pack(*fields) + b"".join(literals)


def _sparse_fields(instruction: Instruction, operand: Buffer, address: Address) -> list[int]:
    rows, row_map = instruction.attrs["tables"][operand]
    return [address(rows), address(row_map), rows.shape[1], row_map.size - 1]
