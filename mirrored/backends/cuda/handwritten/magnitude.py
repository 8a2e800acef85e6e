"""Launches of `kernels/magnitude.cu`, which checks a step for NaN and infinity."""

import struct
from collections.abc import Iterator

from mirrored.backends.cuda.launches import (
    BUSY_BLOCKS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    source_of,
)
from mirrored.compiler.program import Instruction

_TYPES = ("float16", "bfloat16", "float32", "float64")
_TENSORS = 128  # a power of two that the kernel's arguments have room for
_CHUNK_BYTES = 1 << 14


def largest_magnitude(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """The launches for "max_abs", or for "all_finite", whose result is a flag."""
    (result,), tensors = instruction.outputs, instruction.inputs
    source = source_of("elementwise.cuh", "reduce.cuh", "magnitude.cu", TENSORS=_TENSORS, CHUNK_BYTES=_CHUNK_BYTES)
    for start in range(0, len(tensors), _TENSORS):
        part, listed, chunks = tensors[start : start + _TENSORS], b"", 0
        for x in part:
            listed += struct.pack("<qqii", address(x), x.size, _TYPES.index(x.dtype), chunks)
            chunks += blocks_for(x.nbytes, _CHUNK_BYTES)
        listed += struct.pack("<qqii", 0, 0, 0, chunks) * (_TENSORS - len(part))
        args = pack(address(result), result.dtype == "bool", start > 0, chunks) + listed
        yield linear_launch(source, "largest_magnitude", min(chunks, 4 * BUSY_BLOCKS), args)
