"""Launches of `kernels/sort.cu` and `kernels/permute.cu`."""

from collections.abc import Iterator

from mirrored.backends.cuda.launches import (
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

_CHUNK = 2048  # items of up to 16 bytes, in the shared memory that any card gives a block


def argsort(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (x,), (indices,) = instruction.inputs, instruction.outputs
    size, count, key_bytes = x.shape[-1], indices.shape[-1], max(x.itemsize, 4)
    rows, length = x.size // size, min(power_of_two(size), _CHUNK)
    runs, merges = blocks_for(size, length), list(_merges(blocks_for(size, length), min(length, count), count))
    half = rows * max((runs * length for runs, length in merges), default=0)  # merges go from one half to the other
    source = source_of("sort.cu", T=x.dtype, Key=f"uint{8 * key_bytes}", CHUNK=_CHUNK)

    def launch(name: str, blocks: int, *fields: int) -> KernelLaunch:
        args = pack(address(x), address(indices), rows, size, count, instruction.attrs["descending"], *fields)
        return linear_launch(source, name, blocks, args, 2 * half * 2 * key_bytes)

    yield launch("sort_runs", blocks_for(rows * runs * length, _CHUNK), runs, length, 0, 0)
    for number, (runs, length) in enumerate(merges):
        read = number % 2 * half
        threads = rows * blocks_for(runs, 2) * blocks_for(min(2 * length, count), _CHUNK // THREADS)
        yield launch("merge_runs", blocks_for(threads), runs, length, read, half - read)


def permute(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    (x, order), (y,) = instruction.inputs, instruction.outputs
    args = pack(*map(address, (x, order, y)), x.size, x.shape[-1], instruction.attrs["inverse"])
    yield linear_launch(source_of("permute.cu", T=x.dtype), "permute", blocks_for(x.size), args)


def _merges(runs: int, length: int, count: int) -> Iterator[tuple[int, int]]:
    """The number and the length of a row's runs before each merge."""
    while runs > 1:
        yield runs, length
        runs, length = blocks_for(runs, 2), min(2 * length, count)
