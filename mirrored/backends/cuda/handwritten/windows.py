"""Launches of the kernels for pools, im2col, and the convolutions that cuDNN refuses."""

import math
from collections.abc import Iterator

from mirrored.backends.cuda.launches import (
    THREADS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    source_of,
    window_fields,
)
from mirrored.compiler.program import Instruction
from mirrored.graph.window import Sizes, Window

_STAGED_BYTES = 1 << 14  # of shared memory for a block of `patches`
_POSITIONS_A_THREAD = 4


def _listed(sizes: Sizes) -> str:
    return ", ".join(map(str, sizes))


def _cells(window: Window) -> int:
    """How many threads unpool one image. Along an axis with a stride of 2, each has two pixels."""
    axes = zip(window.image, window.strides, window.before, strict=True)
    return math.prod(blocks_for(before % 2 + size, 2) if stride == 2 else size for size, stride, before in axes)


def pool(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (x, *others), (y, *winners), window = instruction.inputs, instruction.outputs, instruction.attrs["window"].in_volume
    bias = address(others.pop()) if instruction.op == "rectified_max_pool" else 0
    winners, vector = winners or others, math.gcd(x.shape[-1], 16 // x.itemsize)
    types = {"T": x.dtype, "Winner": winners[0].dtype if winners else "uint8"}
    form = {"V": vector, "RANK": len(x.shape) - 2, "SIZES": _listed(window.size), "STRIDES": _listed(window.strides)}
    source = source_of("elementwise.cuh", "window.cuh", "pool.cu", **types, **form)
    batch, vectors = x.shape[0], x.shape[-1] // vector
    addresses = address(x), address(y), address(winners[0]) if winners else 0, bias
    args = pack(*addresses, batch, vectors, *window_fields(window))
    places = _cells(window) if instruction.op.endswith("unpool") else math.prod(window.result)
    yield linear_launch(source, instruction.op, blocks_for(batch * places * vectors), args)


def patches(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (x,), (y,), window = instruction.inputs, instruction.outputs, instruction.attrs["window"].in_volume
    (deep, tall, wide), channels, vector = window.size, x.shape[-1], 16 // x.itemsize
    step = min(window.strides[2], wide) if window.dilation[2] == 1 else wide
    column_bytes = deep * tall * channels * x.itemsize
    runs = blocks_for(window.result[2], max(0, _STAGED_BYTES // column_bytes - wide) // step + 1)
    run, across = blocks_for(window.result[2], runs), y.shape[-1] // vector
    runs = blocks_for(window.result[2], run)
    down = max(blocks_for(32, across), min(THREADS // across, blocks_for(run, _POSITIONS_A_THREAD)))
    form = {"V": vector, "DEEP": deep, "TALL": tall, "WIDE": wide, "CHANNELS": channels, "STEP": step}
    yield KernelLaunch(
        source_of("window.cuh", "patches.cu", T=x.dtype, **form),
        "patches",
        (math.prod(y.shape[:-2]) * runs, 1),
        (across, down),
        pack(address(x), address(y), run, runs, *window_fields(window)),
        shared_bytes=((run - 1) * step + wide) * column_bytes,
    )


def plain_conv(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    op, (first, second), (y,) = instruction.op, instruction.inputs, instruction.outputs
    filters, groups = y if op == "conv_filter_grad" else second, instruction.attrs["groups"]
    source = source_of("elementwise.cuh", "reduce.cuh", "window.cuh", "conv.cu", T=y.dtype)
    fields = [*map(address, (first, second, y)), first.shape[0], groups, filters.shape[-1], filters.shape[0] // groups]
    args = pack(*fields, *window_fields(instruction.attrs["window"].in_volume))
    yield linear_launch(source, op, y.size if op == "conv_filter_grad" else blocks_for(y.size), args)
