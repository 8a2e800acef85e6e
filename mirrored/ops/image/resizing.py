"""Resampling images along their axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrored.graph.normalization import widen
from mirrored.graph.tables import table
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.ops import arithmetic
from mirrored.ops.arithmetic import minimum, where
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, rounded_like, to_ints, to_tensor
from mirrored.ops.creation import arange
from mirrored.ops.dispatch import operation
from mirrored.ops.image.layout import as_images, in_format, padded, pair, pick
from mirrored.ops.products import tensordot
from mirrored.ops.reductions import sum as total
from mirrored.ops.shapes import moveaxis
from mirrored.ops.special import sinc


def _cubic(x: Tensor) -> Tensor:
    return where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


# Each filter's radius, and its weight as a function of the distance.
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos3": (3, lambda x: sinc(x) * sinc(x / 3)),
    "lanczos5": (5, lambda x: sinc(x) * sinc(x / 5)),
}
INTERPOLATIONS = ("nearest", *_FILTERS)
_METHODS = {
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "bilinear"),
    **dict.fromkeys(["cubic", "bicubic", "tricubic"], "bicubic"),
    "lanczos3": "lanczos3",
    "lanczos5": "lanczos5",
}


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
    """Resize images to `size`, which is `(height, width)`, sampling at pixel centres.

    - `interpolation`: "nearest", "bilinear", "bicubic", "lanczos3" or "lanczos5". All but "nearest" turn integers into
      floats.
    - `antialias`: widen the filter when shrinking, so that fine detail is averaged instead of skipped.
    - `crop_to_aspect_ratio`, `pad_to_aspect_ratio`: avoid distortion by first cropping the centre, or padding with
      `fill_value`.
    """
    x, (height, width) = as_images(images, data_format), pair("size", size)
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
        x = padded(x, margins, margins, fill_value)
    if interpolation == "nearest":
        return in_format(_nearest(_nearest(x, -3, height), -2, width), data_format)
    y = _resampled(_resampled(x, -3, height, interpolation, antialias), -2, width, interpolation, antialias)
    return in_format(rounded_like(widen(y), x), data_format)


def crop_center(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[-3] - height) // 2, (x.shape[-2] - width) // 2
    return x[..., top : top + height, left : left + width, :]


def _nearest(x: Tensor, axis: int, size: int) -> Tensor:
    length = x.shape[axis]
    return x if size == length else pick(x, axis, (size,), lambda: (2 * np.arange(size) + 1) * length // (2 * size))


def _resampled(x: Tensor, axis: int, size: int, interpolation: str, antialias: bool) -> Tensor:
    """Resize one axis. Each new pixel is a weighted sum of the old pixels (taps) within the filter's radius."""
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
        weights = np.where(
            (distances < radius) & (places >= 0) & (places < length), weigh(constant(distances, "float64")), 0
        )
        return weights / weights.sum(0)

    pixels = widen(pick(x, axis, shape, lambda: taps().clip(0, length - 1)))
    return total(pixels * table(shape + (1,) * (-axis - 1), pixels.dtype, shares), axis - 1)


@operation
def scale_and_translate(
    images: Any,
    output_shape: Sequence[int],
    scale: Any,
    translation: Any,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    """Move each position `p` along the axes `spatial_dims` to `p * scale + translation`, filling with zeros.

    `scale` and `translation` have a number for each of those axes, and may be tensors. `output_shape` covers all axes.
    `method` is "linear", "cubic", "lanczos3" or "lanczos5".
    """
    x, shape = to_tensor(images), to_ints(output_shape)
    name = _METHODS[one_of("method", method, _METHODS)]
    if len(shape) != x.ndim:
        raise ValueError(f"`output_shape` needs a size for each axis of {x.shape}, but got {shape}.")
    y = widen(x)
    for axis, factor, shift in zip(spatial_dims, cast(scale, y.dtype), cast(translation, y.dtype), strict=True):
        weights = _weight_matrix(x.shape[axis], (arange(shape[axis]) + 0.5 - shift) / factor, name, antialias, factor)
        y = moveaxis(tensordot(y, weights, (axis, 0)), -1, axis)
    return rounded_like(y, x)


def _weight_matrix(length: int, centers: Tensor, interpolation: str, antialias: bool, factor: Tensor) -> Tensor:
    """The (old pixels, new pixels) interpolation weights, for new pixels that are sampled at `centers`."""
    radius, weigh = _FILTERS[interpolation]
    distances = abs(arange(length)[:, None] + 0.5 - centers) * (minimum(factor, 1) if antialias else 1)
    weights = where(distances < radius, weigh(distances), 0)
    return where((centers >= 0) & (centers <= length), arithmetic.divide_no_nan(weights, total(weights, 0)), 0)
