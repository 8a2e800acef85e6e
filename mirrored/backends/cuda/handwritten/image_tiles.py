"""What the launches of the kernels built on `kernels/image_tiles.cuh` share."""

import math

from mirrored.compiler.program import Buffer

# The rows and columns that a tile may have. Those with a factor of 7 divide the usual sizes of images.
SHAPES = [
    (rows, size // rows) for size in (16, 64, 112, 128, 224, 256) for rows in (1, 2, 4, 8, 16) if size // rows >= 7
]
_BLOCK_SHARED_BYTES = 96 << 10  # which every card from Ampere on allows
_PROCESSOR_SHARED_BYTES = 224 << 10
_FEW_PIXELS = 2048


def tile_bytes(pixels: int, channels: int) -> int:
    """The shared memory for a tile of 16-bit pixels, each padded by 16 bytes to avoid bank conflicts."""
    return 2 * pixels * (channels + 8)


def resident_blocks(stage_bytes: int) -> int:
    """How many blocks with two stages of this size fit in a multiprocessor's shared memory."""
    return _PROCESSOR_SHARED_BYTES // (2 * stage_bytes + 1024) if 2 * stage_bytes <= _BLOCK_SHARED_BYTES else 0


def is_small(images: Buffer) -> bool:
    """Whether the images are so small that any kernel's time is mostly its launch."""
    return math.prod(images.shape[:-1]) <= _FEW_PIXELS
