"""Split reductions: one kernel leaves partial sums in scratch memory, and a second adds them in a fixed order."""

from mirrored.backends.cuda.launches import Address, KernelLaunch, blocks_for, pack, power_of_two, source_of
from mirrored.compiler.program import Buffer
from mirrored.graph import dtypes

_THREADS = 512
_PARTS_A_THREAD = 8


def part_bytes(total: Buffer) -> int:
    """The bytes of one partial sum of `total`."""
    return total.size * dtypes.ITEMSIZE[dtypes.widened(total.dtype)]


def sum_of_parts(scratch_bytes: int, total: Buffer, address: Address) -> KernelLaunch:
    parts = scratch_bytes // part_bytes(total)
    down = min(power_of_two(blocks_for(parts, _PARTS_A_THREAD)), 64)
    across = min(32, _THREADS // down)
    source = source_of("elementwise.cuh", "reduce.cuh", "parts.cu", T=total.dtype)
    args = pack(address(total), parts, total.size)
    return KernelLaunch(source, "sum_parts", (blocks_for(total.size, across), 1), (across, down), args, scratch_bytes)
