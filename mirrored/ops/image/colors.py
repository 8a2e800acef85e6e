"""Conversions between colour spaces."""

from typing import Any

from mirrored.graph import dtypes
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Tensor
from mirrored.ops import arithmetic
from mirrored.ops.arithmetic import clip, where
from mirrored.ops.core import cast, rounded_like
from mirrored.ops.dispatch import operation
from mirrored.ops.image.layout import as_images, in_format
from mirrored.ops.reductions import max as greatest
from mirrored.ops.reductions import min as least
from mirrored.ops.reductions import sum as total
from mirrored.ops.shapes import stack, unstack


@operation
def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    """0.2989 R + 0.587 G + 0.114 B, as one channel."""
    x = as_images(images, data_format)
    if x.shape[-1] not in (1, 3):
        raise ValueError(f"rgb_to_grayscale needs 3 channels, but got shape {x.shape}.")
    gray = x if x.shape[-1] == 1 else cast(total(widen(x) * [0.2989, 0.587, 0.114], -1, keepdims=True), x.dtype)
    return in_format(gray, data_format)


def _three_floats(images: Any, data_format: str | None) -> Tensor:
    x = as_images(images, data_format)
    if x.shape[-1] != 3 or not dtypes.is_float(x.dtype):
        raise ValueError(f"Expected images with 3 channels of floats, but got {x.shape[-1]} of {x.dtype}.")
    return x


@operation
def rgb_to_hsv(images: Any, data_format: str | None = None) -> Tensor:
    """Convert RGB to hue, saturation and value. If the inputs lie between 0 and 1, so do the results."""
    x = _three_floats(images, data_format)
    (red, green, blue), value = unstack(widen(x), axis=-1), greatest(widen(x), -1)
    spread = value - least(widen(x), -1)
    sixths = where(value == green, 2 * spread + blue - red, 4 * spread + red - green)
    hue = arithmetic.divide_no_nan(where(value == red, green - blue, sixths), 6 * spread)
    saturation = where(value > 0, arithmetic.divide_no_nan(spread, value), 0)
    return in_format(rounded_like(stack([where(hue < 0, hue + 1, hue), saturation, value], -1), x), data_format)


@operation
def hsv_to_rgb(images: Any, data_format: str | None = None) -> Tensor:
    """The inverse of `rgb_to_hsv`."""
    x = _three_floats(images, data_format)
    hue, saturation, value = (widen(x)[..., i : i + 1] for i in range(3))
    pure = clip(abs((hue * 6 + [0, 4, 2]) % 6 - 3) - 1, 0, 1)
    return in_format(rounded_like(value * (1 - saturation + saturation * pure), x), data_format)
