"""Cutting images into patches."""

import math
from typing import Any

import numpy as np

from mirrored.graph.shapes import reshape, slice_axis
from mirrored.graph.tensor import Tensor
from mirrored.graph.window import Window
from mirrored.ops.checks import one_of
from mirrored.ops.dispatch import operation
from mirrored.ops.image.layout import as_images, in_format, padded, pair, pick
from mirrored.ops.shapes import swapaxes


@operation
def extract_patches(
    images: Any,
    size: Any,
    strides: Any = None,
    dilation_rate: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Cut images into patches of `size`, giving `(batch, rows, columns, patch height * patch width * channels)`.

    `strides` defaults to `size`, so that the patches do not overlap.
    """
    x = as_images(images, data_format)
    one_of("padding", padding, ["valid", "same"])
    steps, dilation = pair("strides", strides or size), pair("dilation_rate", dilation_rate)
    window = Window.over((x.shape[-3], x.shape[-2]), pair("size", size), steps, padding, dilation)
    x = padded(x, window.before, window.after)
    for i, axis in enumerate((-3, -2)):
        x = _windows(x, axis, window.result[i], window.size[i], steps[i], dilation[i])
    patches = reshape(swapaxes(x, -4, -3), (*x.shape[:-5], *window.result, math.prod(window.size) * x.shape[-1]))
    return in_format(patches, data_format)


def _windows(x: Tensor, axis: int, count: int, size: int, step: int, dilation: int) -> Tensor:
    """Split `axis` into two axes: `count` windows, and the `size` elements of each."""
    if (size == 1 or dilation == 1) and (count == 1 or step == size):  # the windows tile the axis
        return reshape(
            slice_axis(x, x.ndim + axis, range(count * size)), (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        )
    return pick(x, axis, (count, size), lambda: np.arange(count)[:, None] * step + np.arange(size) * dilation)
