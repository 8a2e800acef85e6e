"""Launches of `kernels/filter_tiles.cu`, for the filters' gradients that cuDNN is slow to compute repeatably.

With few channels or a large window, cuDNN's quick kernels add their parts with atomics, and the others leave most of
the card idle.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from mirrored.backends.cuda.handwritten import image_tiles, windows
from mirrored.backends.cuda.handwritten.parts import part_bytes, sum_of_parts
from mirrored.backends.cuda.launches import (
    PROCESSORS,
    Address,
    KernelLaunch,
    Target,
    blocks_for,
    pack,
    source_of,
    window_fields,
)
from mirrored.compiler.program import Instruction
from mirrored.graph import dtypes
from mirrored.graph.window import Sizes, Window

_MOST_WARPS = 12  # on a processor, with the registers that they need
_NARROW, _LARGE_WINDOW = 32, 32  # channels of a group, and cells
_MANY_WEIGHTS = 3 << 19  # enough for cuDNN to fill a card without splitting the sums


class _Tiling(NamedTuple):
    """One way to tile the gradient, as the kernel's macros. `window` is one plane of the convolution's."""

    window: Window
    outs: int
    ins: int
    pane: Sizes
    taps: int
    tile: Sizes

    @property
    def warps(self) -> int:
        return blocks_for(math.prod(self.pane), self.taps)

    @property
    def panes(self) -> int:
        return math.prod(map(blocks_for, self.window.size, self.pane))

    @property
    def tiles(self) -> int:
        return math.prod(map(blocks_for, self.window.result, self.tile))

    @property
    def stage_bytes(self) -> int:
        axes = zip(self.tile, self.window.strides, self.pane, self.window.dilation, strict=True)
        halo = math.prod((tile - 1) * stride + (pane - 1) * dilation + 1 for tile, stride, pane, dilation in axes)
        return image_tiles.tile_bytes(math.prod(self.tile), self.outs) + image_tiles.tile_bytes(halo, self.ins)

    @property
    def resident_blocks(self) -> int:
        return min(_MOST_WARPS // self.warps, image_tiles.resident_blocks(self.stage_bytes))

    def fits(self) -> bool:
        return self.resident_blocks > 0

    def cost(self) -> float:
        """About how many cycles one plane takes: for products, for loading their operands, and for the copies."""
        steps = math.prod(self.tile) // 16 * self.warps
        products, loads = self.taps * self.outs * self.ins / 80, (self.outs + self.taps * self.ins) / 4
        busy = min(1, (self.resident_blocks * self.warps + 4) / (_MOST_WARPS + 4))
        return self.panes * self.tiles * (steps * (products + loads / 2) + self.stage_bytes / 32 + 100) / busy


@lru_cache(256)
def _best_tiling(window: Window, outs: int, ins: int) -> _Tiling | None:
    sides = ({blocks_for(size, count) for count in range(1, size + 1)} for size in window.size)
    panes = product(*map(sorted, sides))
    tilings = (_Tiling(window, outs, ins, *how) for how in product(panes, (1, 2, 3, 4), image_tiles.SHAPES))
    return min(filter(_Tiling.fits, tilings), key=_Tiling.cost, default=None)


def _tiling_of(instruction: Instruction, capability: tuple[int, int]) -> _Tiling | None:
    (x, dy), (result,) = instruction.inputs, instruction.outputs
    if capability < (8, 0):
        return None
    if x.dtype not in dtypes.HALF_PRECISION or x.shape[-1] % 8 or dy.shape[-1] % 8 or result.shape[-1] % 2:
        return None
    outs, ins = (16 if tensor.shape[-1] <= 16 else 32 for tensor in (dy, x))
    return _best_tiling(instruction.attrs["window"].in_volume.plane, outs, ins)


def beats_library(instruction: Instruction, capability: tuple[int, int]) -> bool:
    if image_tiles.is_small(instruction.inputs[1]):
        return False
    count, *size, ins = instruction.outputs[0].shape
    is_narrow = min(ins, count // instruction.attrs["groups"]) <= _NARROW and math.prod(size) > 1
    is_large = math.prod(size) > _LARGE_WINDOW and instruction.outputs[0].size < _MANY_WEIGHTS
    return (is_narrow or is_large) and _tiling_of(instruction, capability) is not None


def conv_filter_grad(instruction: Instruction, address: Address, target: Target) -> Iterator[KernelLaunch]:
    """The launches for a filter gradient that cuDNN is not given, or has refused."""
    tiling = _tiling_of(instruction, target.capability)
    if tiling is None:
        yield from windows.plain_conv(instruction, address)
        return
    launch = _launch(instruction, address, tiling)
    yield from (launch, sum_of_parts(launch.scratch_bytes, instruction.outputs[0], address))


def _in_blocks(ins: int, outs: int, groups: int, tiling: _Tiling) -> int:
    """The most blocks of input channels that one block of filters reads. They start on a multiple of eight."""

    def channels(first: int) -> int:
        first_group, last_group = (out // (outs // groups) for out in (first, min(first + tiling.outs, outs) - 1))
        return (last_group + 1) * (ins // groups) - first_group * (ins // groups) // 8 * 8

    return blocks_for(max(map(channels, range(0, outs, tiling.outs))), tiling.ins)


def _launch(instruction: Instruction, address: Address, tiling: _Tiling) -> KernelLaunch:
    (x, dy), window, groups = instruction.inputs, instruction.attrs["window"].in_volume, instruction.attrs["groups"]
    batch, ins, outs = x.shape[0], x.shape[-1], dy.shape[-1]
    channel_blocks = _in_blocks(ins, outs, groups, tiling), blocks_for(outs, tiling.outs)
    jobs, count = math.prod(channel_blocks) * window.size[0] * tiling.panes, batch * window.result[0] * tiling.tiles
    parts = max(1, min(PROCESSORS * tiling.resident_blocks // jobs, count // 2))
    pairs = {
        ("PANE_HEIGHT", "PANE_WIDTH"): tiling.pane,
        ("TILE_HEIGHT", "TILE_WIDTH"): tiling.tile,
        ("STRIDE_DOWN", "STRIDE_ACROSS"): window.strides[1:],
        ("DILATION_DOWN", "DILATION_ACROSS"): window.dilation[1:],
    }
    form = {name: size for names, sizes in pairs.items() for name, size in zip(names, sizes, strict=True)}
    form |= {"OUTS": tiling.outs, "INS": tiling.ins, "TAPS": tiling.taps, "LEAST_BLOCKS": tiling.resident_blocks}
    form["DIAGONAL"] = int(ins == outs and 16 % (ins // groups) == 0)
    return KernelLaunch(
        source_of("mma.cuh", "window.cuh", "image_tiles.cuh", "filter_tiles.cu", T=x.dtype, **form),
        "filter_tiles",
        (jobs * parts, 1),
        (32 * tiling.warps, 1),
        pack(address(x), address(dy), batch, groups, ins, outs, *channel_blocks, parts, *window_fields(window)),
        parts * part_bytes(instruction.outputs[0]),
        shared_bytes=2 * tiling.stage_bytes,
    )
