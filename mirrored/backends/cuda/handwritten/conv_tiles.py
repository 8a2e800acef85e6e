"""Launches of `kernels/conv_tiles.cu`, for convolutions so narrow that cuDNN's 64-channel tiles are mostly empty."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from mirrored.backends.cuda.handwritten import image_tiles, windows
from mirrored.backends.cuda.launches import (
    PROCESSOR_REGISTERS,
    PROCESSORS,
    Address,
    KernelLaunch,
    Target,
    blocks_for,
    linear_launch,
    pack,
    source_of,
)
from mirrored.compiler.program import Instruction
from mirrored.graph import dtypes
from mirrored.graph.window import Sizes, Window

_WARPS = 4
_PRODUCT, _WIDEST_UNIT, _WIDEST_SLAB = 16, 32, 64  # in channels
_MOST_FILTER_REGISTERS, _OTHER_REGISTERS = 144, 72
_MOST_STRIDE = 4
_MOST_HALO = 3  # pixels copied for each that a tile covers


class _Tiling(NamedTuple):
    """One way to tile a convolution. The fields are the kernel's macros, which `conv_tiles.cu` explains."""

    window: Window
    is_backward: bool
    ins: int
    outs: int
    units: int
    is_shared: bool
    tile: Sizes

    @property
    def halo(self) -> Sizes:
        """The rows and columns of the source that a tile reads."""

        def along(tile: int, size: int, stride: int, dilation: int, before: int) -> int:
            reach = (size - 1) * dilation
            if self.is_backward:
                return tile + max(0, -((before - reach) // stride)) + (stride - 1 + before) // stride
            return (tile - 1) * stride + reach + 1

        return tuple(map(along, self.tile, *self.slides))

    @property
    def slides(self) -> tuple[Sizes, ...]:
        return self.window.size, self.window.strides, self.window.dilation, self.window.before

    @property
    def tiles(self) -> int:
        window = self.window
        positions = map(blocks_for, window.image, window.strides) if self.is_backward else window.result
        return math.prod(map(blocks_for, positions, self.tile))

    @property
    def filter_registers(self) -> int:
        return math.prod(self.window.size) * self.ins * self.outs // 64

    @property
    def stage_bytes(self) -> int:
        return image_tiles.tile_bytes(math.prod(self.halo), self.ins * (1 if self.is_shared else self.units))

    @property
    def resident_blocks(self) -> int:
        by_registers = PROCESSOR_REGISTERS // (32 * _WARPS * (self.filter_registers + _OTHER_REGISTERS))
        return min(by_registers, image_tiles.resident_blocks(self.stage_bytes))

    def fits(self) -> bool:
        covered = math.prod(self.tile) * (1 if self.is_backward else math.prod(self.window.strides))
        is_dense = math.prod(self.halo) <= _MOST_HALO * covered and max(self.window.strides) <= _MOST_STRIDE
        return is_dense and self.filter_registers <= _MOST_FILTER_REGISTERS and self.resident_blocks > 1

    def cost(self) -> float:
        """About how many cycles one image takes: for the products, and for the copies."""
        rounds = blocks_for(math.prod(self.tile) // 16, _WARPS // self.units)
        each = rounds * _WARPS * self.filter_registers + self.stage_bytes / 32 + 200
        return self.tiles * each * (1 + 1 / self.resident_blocks)


class _Side(NamedTuple):
    """The kernel's struct for the source or the target."""

    height: int
    width: int
    channels: int
    unit: int
    group: int


def _sides(instruction: Instruction) -> list[_Side]:
    """The source and the target. A unit is as many groups as fit one tensor-core product, or part of a wide target."""
    groups, shapes = instruction.attrs["groups"], (instruction.inputs[0].shape, instruction.outputs[0].shape)
    merged = math.gcd(groups, _power_of_two_within(max(1, _PRODUCT * groups // max(shape[-1] for shape in shapes))))
    source, target = (_Side(h, w, count, count // groups * merged, count // groups) for _, h, w, count in shapes)
    if groups == 1 and source.unit <= _PRODUCT and target.unit > _WIDEST_UNIT and target.unit % _PRODUCT == 0:
        target = target._replace(unit=math.gcd(target.unit, _WIDEST_UNIT))
    return [source, target]


def _power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() - 1


@lru_cache(256)
def _quickest(tiling: _Tiling) -> _Tiling | None:
    tilings = (tiling._replace(tile=shape) for shape in image_tiles.SHAPES)
    return min(filter(_Tiling.fits, tilings), key=_Tiling.cost, default=None)


def _tiling_of(instruction: Instruction, capability: tuple[int, int]) -> _Tiling | None:
    window = instruction.attrs["window"]
    if capability < (8, 0) or instruction.inputs[0].dtype not in dtypes.HALF_PRECISION or window.rank != 2:
        return None
    source, target = _sides(instruction)
    if any(side.unit % 8 or side.unit > _WIDEST_UNIT for side in (source, target)):
        return None
    ins, outs = (_PRODUCT * blocks_for(side.unit, _PRODUCT) for side in (source, target))
    units = target.channels // target.unit
    in_a_block, is_shared = min(_WIDEST_SLAB // ins, _power_of_two_within(units)), source.channels < units * source.unit
    return _quickest(_Tiling(window, instruction.op == "conv_input_grad", ins, outs, in_a_block, is_shared, ()))


def beats_library(instruction: Instruction, capability: tuple[int, int]) -> bool:
    return not image_tiles.is_small(instruction.outputs[0]) and _tiling_of(instruction, capability) is not None


def conv(instruction: Instruction, address: Address, target: Target) -> Iterator[KernelLaunch]:
    """The launches for a convolution or its input's gradient that cuDNN is not given, or has refused."""
    tiling = _tiling_of(instruction, target.capability)
    return windows.plain_conv(instruction, address) if tiling is None else _launches(instruction, address, tiling)


def _launches(instruction: Instruction, address: Address, tiling: _Tiling) -> Iterator[KernelLaunch]:
    (x, filters), (y,), sides = instruction.inputs, instruction.outputs, _sides(instruction)
    rows, columns = (", ".join(map(str, axis)) for axis in zip(*tiling.slides, strict=True))
    source = source_of(
        *("mma.cuh", "image_tiles.cuh", "conv_tiles.cu"),
        T=x.dtype,
        BACKWARD=int(tiling.is_backward),
        ROWS=rows,
        COLUMNS=columns,
        INS=tiling.ins,
        OUTS=tiling.outs,
        UNITS=tiling.units,
        SHARED=int(tiling.is_shared),
        TILE_HEIGHT=tiling.tile[0],
        TILE_WIDTH=tiling.tile[1],
        HALO_HEIGHT=tiling.halo[0],
        HALO_WIDTH=tiling.halo[1],
        BLOCK=32 * _WARPS,
        LEAST_BLOCKS=tiling.resident_blocks,
    )
    batch, units = x.shape[0], sides[1].channels // sides[1].unit
    slabs, words = blocks_for(units, tiling.units), units * tiling.filter_registers * 32
    parts = max(1, min(PROCESSORS * tiling.resident_blocks // slabs, batch * tiling.tiles))
    args = pack(*map(address, (x, filters, y)), batch, units, parts, *sides[0], *sides[1])
    yield linear_launch(source, "arrange_filters", blocks_for(words), args, 4 * words)
    grid, block = (slabs * parts, 1), (32 * _WARPS, 1)
    yield KernelLaunch(source, "conv_tiles", grid, block, args, 4 * words, shared_bytes=2 * tiling.stage_bytes)
