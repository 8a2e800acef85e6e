"""A strided convolution of a thin image, as one without strides of an image with fewer, wider pixels (space to depth).

Each pixel of that image is a block of the original's, one stride high and wide. This copies the image once, where
im2col would copy it a dozen times for the 7x7 window that many networks start with.
"""

import math

from mirrored.graph import dtypes, im2col
from mirrored.graph.shapes import pad, reshape, slice_, transpose
from mirrored.graph.tensor import Tensor
from mirrored.graph.window import Sizes, Window

_WIDTHS = range(9, 17)  # of a block, which then fills most of one product of the tensor cores
_CELLS = range(9, 19)  # of the new window. With fewer, im2col's copy is small. With more, the filters are too large.
_SWAPPED = (0, 1, 3, 2, 4, 5)


def is_worth_folding(x: Tensor, window: Window) -> bool:
    if x.dtype not in dtypes.HALF_PRECISION or window.dilation != (1, 1) or window.strides == (1, 1):
        return False
    return math.prod(window.strides) * x.shape[-1] in _WIDTHS and math.prod(_size(window)) in _CELLS


def folded(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """The space-to-depth image, which includes the padding, and the window over that."""
    size, ones = _size(window), (1, 1)
    image = tuple(count + cells - 1 for count, cells in zip(window.result, size, strict=True))
    axes = zip(image, window.strides, window.before, window.image, strict=True)
    after = tuple(count * stride - before - length for count, stride, before, length in axes)
    blocks = Window(window.image, window.strides, window.strides, ones, window.before, tuple(max(0, n) for n in after))
    return im2col.patches(x, blocks), Window(image, size, ones, ones, (0, 0), (0, 0))


def folded_filters(filters: Tensor, window: Window, width: int) -> Tensor:
    """The filters for the space-to-depth image, whose pixels have `width` channels."""
    (count, *_, channels), (rows, columns), (down, across) = filters.shape, _size(window), window.strides
    whole = _padded(filters, (count, rows * down, columns * across, channels))
    blocks = transpose(reshape(whole, (count, rows, down, columns, across, channels)), _SWAPPED)
    return _padded(reshape(blocks, (count, rows, columns, -1)), (count, rows, columns, width))


def unfolded_filters(filters: Tensor, window: Window, channels: int) -> Tensor:
    """The inverse of `folded_filters`."""
    (count, rows, columns, _), (down, across) = filters.shape, window.strides
    blocks = reshape(
        _cut(filters, (count, rows, columns, down * across * channels)), (count, rows, columns, down, across, channels)
    )
    whole = reshape(transpose(blocks, _SWAPPED), (count, rows * down, columns * across, channels))
    return _cut(whole, (count, *window.size, channels))


def _size(window: Window) -> Sizes:
    """The size of the window over the space-to-depth image."""
    return tuple(-(-size // stride) for size, stride in zip(window.size, window.strides, strict=True))


def _padded(x: Tensor, shape: Sizes) -> Tensor:
    return pad(x, shape, list(map(range, x.shape)))


def _cut(x: Tensor, shape: Sizes) -> Tensor:
    return slice_(x, list(map(range, shape)))
