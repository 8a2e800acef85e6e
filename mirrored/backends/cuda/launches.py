"""Kernel launches as plain data, so that they can be planned and compiled without a GPU."""

import struct
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import NamedTuple

from mirrored.compiler.program import Buffer

THREADS = 256
# Each stream's scratch memory starts with counters that kernels leave at zero. The rest is free for all.
COUNTER_BYTES = 4096
PARTS_A_LANE = 8  # the most totals of other blocks that a thread of a reduction's last block joins
_SHARED: dict[str, object] = {"THREADS": THREADS, "COUNTER_BYTES": COUNTER_BYTES, "PARTS_A_LANE": PARTS_A_LANE}

Address = Callable[[Buffer], int]


class KernelLaunch(NamedTuple):
    source: str
    name: str
    grid: tuple[int, int]
    block: tuple[int, int]
    args: bytes
    scratch_bytes: int = 0
    zeroes_scratch: bool = False


def blocks_for(threads: int, per_block: int = THREADS) -> int:
    return max(1, -(-threads // per_block))


def pack(*fields: int) -> bytes:
    return struct.pack(f"<{len(fields)}q", *fields)


@cache
def source_of(*files: str, **definitions: object) -> str:
    """The files of `kernels/` after common.cuh, with these macros defined."""
    folder = resources.files(__package__) / "kernels"
    common, *texts = ((folder / name).read_text() for name in ("common.cuh", *files))
    macros = [f"#define {name} {value}" for name, value in (_SHARED | definitions).items()]
    return "\n".join([common, *macros, *texts])
