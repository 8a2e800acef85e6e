"""Kernel launches as plain data, so that they can be planned and compiled without a GPU."""

import struct
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import NamedTuple

from mirrored.compiler.program import Buffer
from mirrored.graph.window import Window

THREADS = 256
BUSY_BLOCKS = 264  # enough to fill a large card. It is the same on every card, so that sums are too.
PROCESSORS = BUSY_BLOCKS // 2  # the streaming multiprocessors (SMs) of such a card
STRIDING_BLOCKS = 2048  # for kernels with a grid-stride loop
PROCESSOR_REGISTERS, THREAD_REGISTERS = 1 << 16, 255  # the hardware's limits
# Each stream's scratch memory starts with counters that kernels leave at zero. Any kernel may overwrite the rest.
COUNTER_BYTES = 4096
_SHARED: dict[str, object] = {"THREADS": THREADS, "COUNTER_BYTES": COUNTER_BYTES}
_SHARED_KIB = {(7, 0): 96, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}

Address = Callable[[Buffer], int]


class Target(NamedTuple):
    """The architecture that a launch is for, and whether float32 matmuls may round their operands to TF32."""

    capability: tuple[int, int] = (9, 0)
    tf32: bool = False


class KernelLaunch(NamedTuple):
    """A kernel's source and name, its grid and block, and its packed arguments."""

    source: str
    name: str
    grid: tuple[int, int]
    block: tuple[int, int]
    args: bytes
    scratch_bytes: int = 0
    zeroes_scratch: bool = False
    shared_bytes: int = 0  # of each block's `dynamic_shared()`


def linear_launch(source: str, name: str, blocks: int, args: bytes, scratch_bytes: int = 0) -> KernelLaunch:
    """A launch with a one-dimensional grid of blocks of `THREADS` threads."""
    return KernelLaunch(source, name, (blocks, 1), (THREADS, 1), args, scratch_bytes)


def most_shared_bytes(capability: tuple[int, int]) -> int:
    """The shared memory that one block may have on such a card."""
    least = 99 if capability >= (8, 0) else 64 if capability >= (7, 0) else 48
    return 1024 * _SHARED_KIB.get(capability, least)


def blocks_for(threads: int, per_block: int = THREADS) -> int:
    """How many blocks cover this many threads: a division that rounds up, and gives at least 1."""
    return max(1, -(-threads // per_block))


def power_of_two(at_least: int) -> int:
    """The least power of two that is `at_least` or more."""
    return 1 << (at_least - 1).bit_length()


def window_fields(window: Window) -> list[int]:
    """The fields of an `Axis` of window.cuh, for each axis of the window."""
    fields = (window.image, window.size, window.strides, window.dilation, window.before, window.result)
    return [field[axis] for axis in range(window.rank) for field in fields]


def pack(*fields: int) -> bytes:
    """The fields of a kernel's `Args` struct, as 64-bit integers."""
    return struct.pack(f"<{len(fields)}q", *fields)


@cache
def source_of(*files: str, **definitions: object) -> str:
    """The files of `kernels/` after common.cuh, with these macros defined."""
    folder = resources.files(__package__) / "kernels"
    common, *texts = ((folder / name).read_text() for name in ("common.cuh", *files))
    macros = [f"#define {name} {value}" for name, value in (_SHARED | definitions).items()]
    return "\n".join([common, *macros, *texts])
