"""Ops on images of shape (batch, height, width, channels), or on one image without the batch axis.

With `data_format="channels_first"`, the channels come before the height.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mirrored.graph import dtypes, indexing
from mirrored.graph.normalization import widen
from mirrored.graph.shapes import reshape, slice_axis
from mirrored.graph.tables import table
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.window import Sizes, Window
from mirrored.omitted import explain_omitted
from mirrored.ops import arithmetic
from mirrored.ops.arithmetic import clip, floor, minimum, sign, where
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, rounded_like, to_ints, to_tensor
from mirrored.ops.data_formats import from_channels_last, to_channels_last
from mirrored.ops.dispatch import operation
from mirrored.ops.reductions import sum as total
from mirrored.ops.shapes import pad, swapaxes

__all__ = ["affine_transform", "extract_patches", "resize", "rgb_to_grayscale"]


def _cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# How far each filter reaches, and the weight that it gives to a pixel at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
}
INTERPOLATIONS = ("nearest", *_FILTERS)

# The pixel that stands in for one outside an axis of `size`.
FILL_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda i, size: clip(i, 0, size - 1),
    "nearest": lambda i, size: clip(i, 0, size - 1),
    "wrap": lambda i, size: i % size,
    "reflect": lambda i, size: minimum(i % (2 * size), (-1 - i) % (2 * size)),
    "mirror": lambda i, size: minimum(i % max(2 * size - 2, 1), -i % max(2 * size - 2, 1)),
}


def _images(images: Any, data_format: str | None) -> Tensor:
    x = to_tensor(images)
    if x.ndim not in (3, 4):
        raise ValueError(f"Images are (height, width, channels), with or without a batch, but got shape {x.shape}.")
    return to_channels_last(x, data_format, x.ndim - 3)


def _in_format(images: Tensor, data_format: str | None) -> Tensor:
    return from_channels_last(images, data_format, images.ndim - 3)


def _pair(name: str, value: Any) -> Sizes:
    numbers = to_ints(value)
    if len(numbers) not in (1, 2) or min(numbers) < 1:
        raise ValueError(f"`{name}` must be a positive height and width, but got {value!r}.")
    return numbers[0], numbers[-1]


def _pick(x: Tensor, axis: int, shape: Sizes, indices: Callable[[], Array]) -> Tensor:
    return indexing.take(x, table(shape, "int32", indices), axis, checked=True)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    return pad(x, [*[(0, 0)] * (x.ndim - 3), *zip(before, after, strict=True), (0, 0)], constant_values=value)


@operation
def resize(
    images: Any,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """Images of `size`, sampled at pixel centres. Unless `interpolation` is "nearest", integers become floats."""
    x, (height, width) = _images(images, data_format), _pair("size", size)
    one_of("interpolation", interpolation, INTERPOLATIONS)
    one_of("fill_mode", fill_mode, ["constant"])
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Set `crop_to_aspect_ratio` or `pad_to_aspect_ratio`, not both.")
    rows, columns = x.shape[-3:-1]
    # What each side would have to be for the other to stay as it is.
    fitted = columns * height // width, rows * width // height
    if crop_to_aspect_ratio:
        x = crop_center(x, max(min(rows, fitted[0]), 1), max(min(columns, fitted[1]), 1))
    elif pad_to_aspect_ratio:
        margins = max(fitted[0] - rows, 0) // 2, max(fitted[1] - columns, 0) // 2
        x = _padded(x, margins, margins, fill_value)
    if interpolation == "nearest":
        return _in_format(_nearest(_nearest(x, -3, height), -2, width), data_format)
    y = _resampled(_resampled(x, -3, height, interpolation, antialias), -2, width, interpolation, antialias)
    return _in_format(rounded_like(widen(y), x), data_format)


def crop_center(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[-3] - height) // 2, (x.shape[-2] - width) // 2
    return x[..., top : top + height, left : left + width, :]


def _nearest(x: Tensor, axis: int, size: int) -> Tensor:
    length = x.shape[axis]
    return x if size == length else _pick(x, axis, (size,), lambda: (2 * np.arange(size) + 1) * length // (2 * size))


def _resampled(x: Tensor, axis: int, size: int, interpolation: str, antialias: bool) -> Tensor:
    """Each new pixel is a weighted sum of the few old ones, its taps, that the filter reaches."""
    length, (radius, weigh) = x.shape[axis], _FILTERS[interpolation]
    if size == length:
        return x
    stretch = max(length / size, 1) if antialias else 1
    shape = math.ceil(2 * radius * stretch), size

    def centers() -> Array:
        return (np.arange(size) + 0.5) * length / size - 0.5

    def taps() -> Array:
        return np.floor(centers() - radius * stretch) + 1 + np.arange(shape[0])[:, None]

    def shares() -> Array:
        distances = np.abs((places := taps()) - centers()) / stretch
        weights = np.where((distances < radius) & (places >= 0) & (places < length), weigh(distances), 0)
        return weights / weights.sum(0)

    pixels = widen(_pick(x, axis, shape, lambda: taps().clip(0, length - 1)))
    return total(pixels * table(shape + (1,) * (-axis - 1), pixels.dtype, shares), axis - 1)


def _windows(x: Tensor, axis: int, count: int, size: int, step: int, dilation: int) -> Tensor:
    """The axis becomes two: `count` windows, and the `size` cells of each."""
    if (size == 1 or dilation == 1) and (count == 1 or step == size):  # the windows tile the axis
        return reshape(
            slice_axis(x, x.ndim + axis, range(count * size)), (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        )
    return _pick(x, axis, (count, size), lambda: np.arange(count)[:, None] * step + np.arange(size) * dilation)


@operation
def extract_patches(
    images: Any,
    size: Any,
    strides: Any = None,
    dilation_rate: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """(batch, rows, columns, patch): each window's pixels as one vector. `strides` defaults to `size`."""
    x = _images(images, data_format)
    one_of("padding", padding, ["valid", "same"])
    steps, dilation = _pair("strides", strides or size), _pair("dilation_rate", dilation_rate)
    window = Window.over((x.shape[-3], x.shape[-2]), _pair("size", size), steps, padding, dilation)
    x = _padded(x, window.before, window.after)
    for i, axis in enumerate((-3, -2)):
        x = _windows(x, axis, window.result[i], window.size[i], steps[i], dilation[i])
    patches = reshape(swapaxes(x, -4, -3), (*x.shape[:-5], *window.result, math.prod(window.size) * x.shape[-1]))
    return _in_format(patches, data_format)


@operation
def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """`transform` is (a0, a1, a2, b0, b1, b2, c0, c1), for all images or for each.

    The pixel at (x, y) is read from (a0 x + a1 y + a2, b0 x + b1 y + b2) / (c0 x + c1 y + 1).
    """
    pixels, numbers = _images(images, data_format), cast(transform, "float32")
    one_of("interpolation", interpolation, ["nearest", "bilinear"])
    one_of("fill_mode", fill_mode, list(FILL_MODES))
    if numbers.shape not in ((8,), (1, 8), (*pixels.shape[:-3], 8)):
        raise ValueError(f"`transform` needs 8 numbers for each image of {pixels.shape}, but has {numbers.shape}.")
    a0, a1, a2, b0, b1, b2, c0, c1 = (reshape(numbers[..., i], (-1, 1, 1)) for i in range(8))
    y, x = pixel_grid(pixels)
    depth = c0 * x + c1 * y + 1
    rows, columns = (b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth
    result = sample(pixels, rows, columns, interpolation, fill_mode, fill_value)
    result = result if dtypes.is_float(pixels.dtype) else arithmetic.round(result)
    return _in_format(cast(result, pixels.dtype), data_format)


def pixel_grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of every pixel, each of shape (pixels, 1)."""
    height, width = images.shape[-3:-1]
    grid = table((2, height * width, 1), "float32", lambda: np.indices((height, width)))
    return grid[0], grid[1]


def sample(
    images: Tensor, rows: Tensor, columns: Tensor, interpolation: str, fill_mode: str, fill_value: float
) -> Tensor:
    """Float images of the same shape, read at places of shape (batch or 1, pixels, 1)."""
    height, width, channels = images.shape[-3:]
    flat, inside = reshape(images, (math.prod(images.shape[:-3]), height * width, channels)), FILL_MODES[fill_mode]
    terms = []
    for row, row_weight in _neighbours(rows, interpolation):
        for column, column_weight in _neighbours(columns, interpolation):
            top, left = inside(row, height), inside(column, width)
            index = top * width + left
            pixel = widen(indexing.gather(flat, reshape(index, index.shape[:2])))
            if fill_mode == "constant":
                pixel = where((top == row) & (left == column), pixel, fill_value)
            terms.append(pixel * row_weight * column_weight)
    return reshape(sum(terms[1:], terms[0]), images.shape)


def _neighbours(place: Tensor, interpolation: str) -> list[tuple[Tensor, Any]]:
    """The whole pixels around a place on one axis, and their weights."""
    if interpolation == "nearest":
        return [(cast(sign(place) * floor(abs(place) + 0.5), "int32"), 1)]
    below, share = cast(floor(place), "int32"), place - floor(place)
    return [(below, 1 - share), (below + 1, share)]


@operation
def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    """0.2989 R + 0.587 G + 0.114 B, as one channel."""
    x = _images(images, data_format)
    if x.shape[-1] not in (1, 3):
        raise ValueError(f"rgb_to_grayscale needs 3 channels, but got shape {x.shape}.")
    gray = x if x.shape[-1] == 1 else cast(total(widen(x) * [0.2989, 0.587, 0.114], -1, keepdims=True), x.dtype)
    return _in_format(gray, data_format)


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            "crop_images pad_images": "Use slicing, or `ops.pad`.",
            "[a-z].*": "If Keras has it, compose it from `ops`, or apply it before `fit`.",
        },
    )
