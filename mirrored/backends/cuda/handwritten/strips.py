"""Launches of the kernels built on `kernels/strips.cuh`, and the choice of how much work a thread gets."""

import math
from typing import NamedTuple

from mirrored.backends.cuda.handwritten.parts import part_bytes
from mirrored.backends.cuda.launches import (
    PROCESSOR_REGISTERS,
    PROCESSORS,
    THREAD_REGISTERS,
    Address,
    KernelLaunch,
    blocks_for,
    pack,
    source_of,
)
from mirrored.compiler.program import Instruction
from mirrored.graph import dtypes
from mirrored.graph.window import Window

_BLOCK = 128
_SPARE_REGISTERS = 36  # for addresses and counters
_MOST_SPAN = 64  # a bit for each column
_MOST_ROW_WORDS = 64  # of a thread's sums for one row of the filters, which go through shared memory
_ROWS_AHEAD = 4
_RAGGED_END = 0.1  # of a round, which is lost since blocks do not all end together


class _Axis(NamedTuple):
    """The kernel's `Slide`, and the sizes that it takes as arguments."""

    size: int
    up: int
    down: int
    offset: int
    spacing: int
    padding: int
    source: int
    target: int

    @staticmethod
    def of(window: Window, axis: int, is_backward: bool) -> "_Axis":
        size, stride, dilation = window.size[axis], window.strides[axis], window.dilation[axis]
        image, result, before = window.image[axis], window.result[axis], window.before[axis]
        if not is_backward:
            return _Axis(size, 1, stride, 0, dilation, before, image, result)
        padding, offset = divmod((size - 1) * dilation - before, stride)
        return _Axis(size, stride, 1, offset, dilation, padding, result, image)

    def reach(self, count: int) -> int:
        return (self.size - 1 + (count - 1) * self.down - self.offset) // self.up + 1

    @property
    def live(self) -> int:
        return blocks_for(self.reach(self.up), self.down)

    @property
    def slide(self) -> str:
        return f"{self.size}, {self.up}, {self.down}, {self.offset}"


class _Tiling(NamedTuple):
    """A thread's part of the image: `vector` channels of a strip that is `tile` pixels wide."""

    rows: _Axis
    columns: _Axis
    dtype: str
    is_filter_gradient: bool
    vector: int
    tile: int

    @property
    def words(self) -> int:
        """The registers that one pixel's sums take."""
        return self.vector * dtypes.ITEMSIZE[dtypes.widened(self.dtype)] // 4

    @property
    def strips(self) -> int:
        return blocks_for(self.columns.target, self.columns.spacing * self.tile) * self.columns.spacing

    @property
    def steps(self) -> int:
        """How many steps a thread takes down one of the interleaved images."""
        rows = self.rows
        if not self.is_filter_gradient:
            return blocks_for(rows.target, rows.spacing * rows.up)
        lead = rows.padding % rows.down + (rows.spacing > 1)  # rows of padding in the first step
        return blocks_for(lead + blocks_for(rows.source, rows.spacing), rows.down)

    @property
    def registers(self) -> int:
        rows, span = self.rows, self.columns.reach(self.tile)
        held = rows.size * self.columns.size + rows.live * rows.up * self.tile + span
        loading = rows.down * span + self.tile * self.is_filter_gradient
        return _SPARE_REGISTERS + held * self.words + loading * blocks_for(self.vector * dtypes.ITEMSIZE[self.dtype], 4)

    @property
    def resident_blocks(self) -> int:
        return min(PROCESSOR_REGISTERS // _BLOCK // self.registers, 8)

    def fits(self) -> bool:
        row_fits = not self.is_filter_gradient or self.columns.size * self.words <= _MOST_ROW_WORDS
        return (
            row_fits
            and self.registers <= THREAD_REGISTERS
            and max(self.columns.reach(self.tile), self.tile) <= _MOST_SPAN
        )

    def cost(self) -> float:
        """About how many instructions one channel of a step takes, across the image."""
        rows, columns = self.rows, self.columns
        pixels = rows.down * columns.reach(self.tile) + rows.up * self.tile
        products = rows.size * columns.size * self.tile / columns.up
        return self.strips * (products + pixels + (30 + 4 * pixels) / self.vector)


def _tilings(instruction: Instruction) -> list[_Tiling]:
    window, x = instruction.attrs["window"], instruction.inputs[0]
    if max(b.nbytes // b.shape[0] for b in (*instruction.inputs, *instruction.outputs)) >> 32:
        return []
    if any(min(pair) > 1 for pair in zip(window.strides, window.dilation, strict=True)):
        return []
    rows, columns = (_Axis.of(window, axis, instruction.op == "depthwise_input_grad") for axis in (0, 1))
    tilings = (
        _Tiling(rows, columns, x.dtype, instruction.op == "depthwise_filter_grad", vector, count * columns.up)
        for vector in (1, 2, 4)
        if x.shape[3] % vector == 0 and vector * x.itemsize <= 16
        for count in (1, 2, 3, 4, 7, 8, 16)
    )
    return [tiling for tiling in tilings if tiling.fits()]


def _lanes(vectors: int) -> int:
    """How many of a block's threads lie along the channels: the most that leave few idle."""
    return next(lanes for lanes in (32, 16, 8, 4, 2, 1) if -vectors % lanes <= vectors / 7)


class _Share(NamedTuple):
    """A thread takes one of the `bands` down an image, which has so many `steps`, in each of several `images`."""

    bands: int
    steps: int
    images: int


def _workers(tiling: _Tiling, share: _Share, batch: int) -> int:
    """How many threads work on the same channels."""
    return blocks_for(batch, share.images) * tiling.rows.spacing * share.bands * tiling.strips


def _share(tiling: _Tiling, batch: int, blocks_a_worker: float) -> _Share:
    """The quickest share. Small ones repeat a thread's setup and halo rows, and large ones underfill the last wave."""
    steps, resident = tiling.steps, tiling.resident_blocks

    def duration(share: _Share) -> float:
        rounds, rest = divmod(math.ceil(_workers(tiling, share, batch) * blocks_a_worker / PROCESSORS), resident)
        repeated = (tiling.rows.live - 1) * (1 - 1 / share.bands) / (4 if tiling.is_filter_gradient else 1)
        each = share.images * (share.steps + repeated + 1) + (4 if tiling.is_filter_gradient else 1.5)
        return (rounds + (rest and (1 + rest / resident) / 2) + _RAGGED_END) * each

    heights = {blocks_for(steps, bands) for bands in (*range(1, 32), *(32 << n for n in range(8)))}
    in_bands = (_Share(blocks_for(steps, height), height, 1) for height in sorted(heights))
    return min((*in_bands, *(_Share(1, steps, images) for images in range(2, min(batch, 64) + 1))), key=duration)


def launch(instruction: Instruction, address: Address, tiling: _Tiling | None = None) -> KernelLaunch | None:
    """The launch, or None if the window does not fit. A filter gradient is left as partial sums in scratch memory."""
    tiling = tiling or min(_tilings(instruction), key=_Tiling.cost, default=None)
    if tiling is None:
        return None
    (first, second), (result,), rows, columns = instruction.inputs, instruction.outputs, tiling.rows, tiling.columns
    batch, channels = first.shape[0], first.shape[3]
    lanes = _lanes(channels // tiling.vector)
    block, slabs = (lanes, _BLOCK // lanes), blocks_for(channels // tiling.vector, lanes)
    share = _share(tiling, batch, slabs / block[1])
    source = source_of(
        "strips.cuh",
        "filter_strips.cu" if tiling.is_filter_gradient else "strips.cu",
        T=first.dtype,
        V=tiling.vector,
        TILE=tiling.tile,
        CHANNELS=channels,
        ROWS=rows.slide,
        COLUMNS=columns.slide,
        SPACING=columns.spacing,
        FLIPPED=int(instruction.op == "depthwise_input_grad"),
        MASK="uint32" if max(columns.reach(tiling.tile), tiling.tile) <= 32 else "uint64",
        BLOCK=math.prod(block),
        LANES=lanes,
        LEAST_BLOCKS=tiling.resident_blocks,
        AHEAD=0 if tiling.is_filter_gradient or rows.down > 1 else _ROWS_AHEAD,  # these load twice as much a step
    )
    fields = [*map(address, (first, second, result)), batch]
    for height, width in (rows.source, columns.source), (rows.target, columns.target):
        fields += [height | width << 32, width * channels * first.itemsize]
    args = pack(*fields, rows.padding, columns.padding, rows.spacing, tiling.strips, *share)
    parts = blocks_for(_workers(tiling, share, batch), block[1])
    grid = parts * slabs, 1
    if not tiling.is_filter_gradient:
        return KernelLaunch(source, "depthwise_strips", grid, block, args)
    scratch_bytes = parts * part_bytes(result)
    return KernelLaunch(source, "depthwise_filter_strips", grid, block, args, scratch_bytes)
