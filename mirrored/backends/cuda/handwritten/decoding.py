"""Launches of the kernels that write and read a key-value cache: kernels/update.cu and kernels/decoding.cu."""

import struct
from collections.abc import Iterator

from mirrored.backends.cuda.launches import (
    BUSY_BLOCKS,
    THREADS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    power_of_two,
    source_of,
)
from mirrored.compiler.program import Instruction
from mirrored.graph.decoding import VECTOR_BYTES

_KEYS_AHEAD = 4  # how many keys a thread loads before it uses any
_MOST_SPLITS = 32  # blocks that share a head


def update_slice(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """The launch that writes a block into the result, which already holds the old values."""
    (_, block, *starts), (y,) = instruction.inputs, instruction.outputs
    start_addresses = dict(zip(instruction.attrs["axes"], map(address, starts), strict=True))
    fields = [address(y), address(block), block.size]
    for axis, size in enumerate(block.shape):
        fields += [size, y.shape[axis] - size, block.strides[axis], y.strides[axis], start_addresses.get(axis, 0)]
    source = source_of("update.cu", T=y.dtype, RANK=len(y.shape))
    yield linear_launch(source, "update_slice", blocks_for(block.size), pack(*fields))


def decoding_attention(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (q, k, v, mask), (y,) = instruction.inputs, instruction.outputs
    rows, _, heads, size = q.shape
    fields = [field for x in (q, k, v) for field in (address(x), *x.broadcast_strides[:3])]
    fields += [address(mask), *(mask.broadcast_strides[axis] for axis in (0, 3, 1))]
    fields += [address(y), heads, heads // k.shape[2], k.shape[1], size]
    lanes = power_of_two(size * y.itemsize // VECTOR_BYTES)
    rounds = blocks_for(k.shape[1], _KEYS_AHEAD * THREADS // lanes)
    splits = max(1, min(rounds, BUSY_BLOCKS // (rows * heads), _MOST_SPLITS))
    source = source_of("elementwise.cuh", "reduce.cuh", "decoding.cu", T=y.dtype, LANES=lanes, AHEAD=_KEYS_AHEAD)
    args = pack(*fields) + struct.pack("<d", instruction.attrs["scale"])
    scratch_bytes = 16 * y.size * splits if splits > 1 else 0
    yield KernelLaunch(source, "decoding_attention", (rows * heads, splits), (THREADS, 1), args, scratch_bytes)
