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
# Each stream's scratch memory starts with counters that kernels leave at zero. The rest is free for all.
COUNTER_BYTES = 4096
_SHARED: dict[str, object] = {"THREADS": THREADS, "COUNTER_BYTES": COUNTER_BYTES}
_SHARED_KIB = {(7, 0): 96, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}

Address = Callable[[Buffer], int]


class Target(NamedTuple):
    """The card that a launch is for, and whether products of float32 may round their operands to TF32."""

    capability: tuple[int, int] = (9, 0)
    tf32: bool = False


class KernelLaunch(NamedTuple):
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
    return max(1, -(-threads // per_block))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def window_fields(window: Window) -> list[int]:
    """An `Axis` of window.cuh for each of its axes."""
    fields = (window.image, window.size, window.strides, window.dilation, window.before, window.result)
    return [field[axis] for axis in range(window.rank) for field in fields]


def pack(*fields: int) -> bytes:
    return struct.pack(f"<{len(fields)}q", *fields)


@cache
def source_of(*files: str, **definitions: object) -> str:
    """The files of `kernels/` after common.cuh, with these macros defined."""
    folder = resources.files(__package__) / "kernels"
    common, *texts = ((folder / name).read_text() for name in ("common.cuh", *files))
    macros = [f"#define {name} {value}" for name, value in (_SHARED | definitions).items()]
    return "\n".join([common, *macros, *texts])
