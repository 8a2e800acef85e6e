"""Launchers of the handwritten kernels in `kernels/`. Each packs its fields in the order of its kernel's `Args`."""

import math
from collections.abc import Callable, Iterator, Sequence

from mirrored.backends.cuda.handwritten import decoding, depthwise, lookups, magnitude, pcg, sorting, windows
from mirrored.backends.cuda.launches import (
    STRIDING_BLOCKS,
    THREADS,
    Address,
    KernelLaunch,
    blocks_for,
    linear_launch,
    pack,
    source_of,
)
from mirrored.compiler.program import SMALL_COPY_BYTES, Instruction

_BATCH_TRANSFERS = 8


def _launch(source: str, name: str, blocks: int, *fields: int) -> KernelLaunch:
    return linear_launch(source, name, blocks, pack(*fields))


def batch_source() -> str:
    return source_of("batch.cu", TRANSFERS=_BATCH_TRANSFERS)


def batch(transfers: Sequence[tuple[int, int, int]], rows: range, index: int) -> Iterator[KernelLaunch]:
    """The launches that gather rows into a batch. Each transfer is a source address, a target and a row's bytes."""
    for start in range(0, len(transfers), _BATCH_TRANSFERS):
        part, fields, units = transfers[start : start + _BATCH_TRANSFERS], [index, rows.start, len(rows)], 0
        for source, target, row_bytes in part:
            unit = next(size for size in (16, 4, 1) if (source | target | row_bytes) % size == 0)
            fields += [source, target, row_bytes, unit]
            units = max(units, len(rows) * row_bytes // unit)
        args = pack(*fields).ljust(8 * (3 + 4 * _BATCH_TRANSFERS), b"\0")
        grid = min(blocks_for(units), STRIDING_BLOCKS), len(part)
        yield KernelLaunch(batch_source(), "gather_batch", grid, (THREADS, 1), args)


def pause(cycles: int) -> KernelLaunch:
    """A launch that keeps a stream busy for this many clock cycles."""
    return KernelLaunch(source_of("pause.cu"), "pause_stream", (1, 1), (1, 1), pack(cycles))


def bytes_source() -> str:
    return source_of("bytes.cu")


def zero(address: int, nbytes: int) -> KernelLaunch:
    return _launch(bytes_source(), "zero_bytes", blocks_for(nbytes), address, 0, nbytes)


def small_copy(target: int, source: int, nbytes: int) -> KernelLaunch | None:
    """A kernel in place of a small, aligned memcpy, since it starts sooner. None for any other copy."""
    if nbytes > SMALL_COPY_BYTES or (target | source | nbytes) % 4:
        return None
    return _launch(bytes_source(), "copy_words", blocks_for(nbytes // 4), target, source, nbytes // 4)


def plain_matmul(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """A slow matmul, for the rare problem that cuBLASLt has no kernel for."""
    (a, b, *bias), (y,), flips = instruction.inputs, instruction.outputs, instruction.attrs["flip"]
    fields = [address(a), address(b), address(bias[0]) if bias else 0, address(y)]
    fields += [math.prod(y.shape[:-2]), *y.shape[-2:], a.shape[-2 if flips[0] else -1]]
    source = source_of("matmul.cu", T=a.dtype, Out=y.dtype)
    yield _launch(source, "matmul", blocks_for(y.size), *fields, *flips, instruction.attrs.get("relu", False))


LAUNCHERS: dict[str, Callable[[Instruction, Address], Iterator[KernelLaunch]]] = {
    "argsort": sorting.argsort,
    "permute": sorting.permute,
    "decoding_attention": decoding.decoding_attention,
    "update_slice": decoding.update_slice,
    "matmul": plain_matmul,
    "patches": windows.patches,
    "pcg_uniform": pcg.pcg_uniform,
    **dict.fromkeys(("all_finite", "max_abs"), magnitude.largest_magnitude),
    "gather": lookups.gather,
    "sparse_fused": lookups.sparse_fused,
    **dict.fromkeys(("scatter_add", "sum_rows"), lookups.scatter),
    **dict.fromkeys(("max_pool", "rectified_max_pool", "average_pool"), windows.pool),
    **dict.fromkeys(("pool_pick", "max_unpool", "average_unpool"), windows.pool),
    **dict.fromkeys(("conv", "conv_input_grad", "conv_filter_grad"), windows.plain_conv),
    **dict.fromkeys(("depthwise_conv", "depthwise_input_grad", "depthwise_filter_grad"), depthwise.depthwise),
}
