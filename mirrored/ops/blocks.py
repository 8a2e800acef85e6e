"""Ops that cut images into blocks: to pool them to a given size, or to trade pixels for channels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph import indexing
from mirrored.graph.elementwise import where
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import reduce
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor, constant
from mirrored.ops import data_formats
from mirrored.ops.checks import positive, positives
from mirrored.ops.core import rounded_like, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import reshape, transpose


def _is_channels_first(data_format: str | None) -> bool:
    return data_formats.standardize(data_format) == "channels_first"


def _adaptive(x: Tensor, output_size: Any, data_format: str | None, pool: Callable[..., Tensor]) -> Tensor:
    """Pool one axis at a time. Bins are padded to one width, and `pool(values, mask, axis)` reduces them."""
    if x.ndim not in (3, 4, 5):
        raise ValueError(f"Adaptive pooling needs a batch, channels and 1 to 3 other axes, but got shape {x.shape}.")
    for axis, size in enumerate(positives("output_size", output_size, x.ndim - 2), 1 + _is_channels_first(data_format)):
        cells, counted = _bins(x.shape[axis], size, x.ndim - axis - 1)
        x = pool(indexing.take(x, cells, axis, checked=True), counted, axis + 1)
    return x


def _bins(length: int, count: int, later_axes: int) -> tuple[Tensor, Tensor]:
    """The input indices of each bin, and a mask that is false where they are padding."""
    # A bin starts a multiple of gcd / count into a cell, so the widest is the one that starts latest.
    shape = count, -(-(length + count - math.gcd(length, count)) // count)

    def cells() -> Any:
        return np.arange(count)[:, None] * length // count + np.arange(shape[1])

    def stops() -> Any:
        return -(-np.arange(1, count + 1)[:, None] * length // count)

    counted = table(shape + (1,) * later_axes, "bool", lambda: cells() < stops())
    return table(shape, "int64", lambda: np.minimum(cells(), stops() - 1)), counted


@operation
def adaptive_average_pool(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
    """The mean of each of `output_size` bins along 1 to 3 axes. Bins overlap where the sizes do not divide."""

    def average(cells: Tensor, counted: Tensor, axis: int) -> Tensor:
        return reduce("sum", where(counted, cells, 0), axis) / reduce("sum", counted, 1)

    x = to_tensor(inputs)
    return rounded_like(_adaptive(widen(x), output_size, data_format, average), x)


@operation
def adaptive_max_pool(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
    """Like `adaptive_average_pool`, but takes the maximum of each bin."""
    return _adaptive(to_tensor(inputs), output_size, data_format, lambda cells, _, axis: reduce("max", cells, axis))


def _sizes(x: Tensor, block_size: int, data_format: str, divided: tuple[int, int]) -> tuple[int, ...]:
    """The batch, rows, columns and channels, once the sides and the channels are divided by powers of the block."""
    if x.ndim != 4:
        raise ValueError(f"Expected a batch of images, but got shape {x.shape}.")
    sizes = transpose(x, (0, 2, 3, 1)).shape if _is_channels_first(data_format) else x.shape
    sides, depth = (positive("block_size", block_size) ** power for power in divided)
    if sizes[1] % sides or sizes[2] % sides or sizes[3] % depth:
        raise ValueError(f"Images of shape {x.shape} are not divisible into blocks of size {block_size}.")
    return sizes[0], sizes[1] // sides, sizes[2] // sides, sizes[3] // depth


@operation
def depth_to_space(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    """Pixel shuffle: `(batch, h, w, c * b * b)` becomes `(batch, h * b, w * b, c)`, where `b` is `block_size`."""
    b, (n, h, w, c) = block_size, _sizes(to_tensor(x), block_size, data_format, (0, 2))
    if _is_channels_first(data_format):
        return reshape(transpose(reshape(x, (n, c, b, b, h, w)), (0, 1, 4, 2, 5, 3)), (n, c, h * b, w * b))
    return reshape(transpose(reshape(x, (n, h, w, b, b, c)), (0, 1, 3, 2, 4, 5)), (n, h * b, w * b, c))


@operation
def space_to_depth(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    """The inverse of `depth_to_space`."""
    b, (n, h, w, c) = block_size, _sizes(to_tensor(x), block_size, data_format, (1, 0))
    if _is_channels_first(data_format):
        return reshape(transpose(reshape(x, (n, c, h, b, w, b)), (0, 1, 3, 5, 2, 4)), (n, c * b * b, h, w))
    return reshape(transpose(reshape(x, (n, h, b, w, b, c)), (0, 1, 3, 2, 4, 5)), (n, h, w, c * b * b))


def _window_cells(image: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """Indices into the flattened image, of shape (window size, windows). Padding gets the index past the end."""
    named = ("kernel_size", kernel_size), ("dilation", dilation), ("stride", stride)
    lines = []
    for length, margin, size, gap, step in zip(
        image, np.broadcast_to(padding, 2), *(positives(*pair, 2) for pair in named), strict=True
    ):
        starts = np.arange(-margin, length + margin - gap * (size - 1), step)
        line = np.arange(size)[:, None] * gap + starts
        lines.append(np.where((line >= 0) & (line < length), line, image[0] * image[1]))
    cells = np.minimum(lines[0][:, None, :, None] * image[1] + lines[1][None, :, None, :], image[0] * image[1])
    return constant(cells.reshape(len(lines[0]) * len(lines[1]), -1), "int32")


@operation
def unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """The sliding windows (im2col) of `(batch, channels, rows, columns)` images.

    The result is `(batch, channels * window size, windows)`. Each option is an integer, or one for each spatial axis.
    """
    x = to_tensor(x)
    if x.ndim != 4:
        raise ValueError(f"unfold needs (batch, channels, rows, columns), but got shape {x.shape}.")
    cells = _window_cells(x.shape[2:], kernel_size, dilation, padding, stride)
    pixels = reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))
    windows = where(cells < pixels.shape[2], indexing.take(pixels, cells, 2, checked=True), constant(0, x.dtype))
    return reshape(windows, (len(x), x.shape[1] * len(cells), cells.shape[1]))


@operation
def fold(x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """Sum windows in the layout of `unfold` into `(batch, channels, *output_size)` images (col2im)."""
    x, (rows, columns) = to_tensor(x), positives("output_size", output_size, 2)
    cells = _window_cells((rows, columns), kernel_size, dilation, padding, stride)
    if x.ndim != 3 or x.shape[1] % len(cells) or x.shape[2] != cells.shape[1]:
        raise ValueError(f"fold needs (batch, channels * {len(cells)}, {cells.shape[1]}), but got shape {x.shape}.")
    channels = x.shape[1] // len(cells)
    values = reshape(x, (len(x) * channels, cells.size, 1))
    sums = indexing.scatter_add(values, reshape(cells, (1, cells.size)), rows * columns + 1)
    return reshape(sums[:, :-1], (len(x), channels, rows, columns))
