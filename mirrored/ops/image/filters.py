"""Filters that mix each pixel with its neighbours. Beyond an image's edge they see zeros."""

from typing import Any

import numpy as np

from mirrored.graph.normalization import widen
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor, constant
from mirrored.ops.arithmetic import exp
from mirrored.ops.core import cast, rounded_like
from mirrored.ops.creation import arange
from mirrored.ops.dispatch import operation
from mirrored.ops.image.layout import as_images, in_format, pair
from mirrored.ops.reductions import sum as total
from mirrored.ops.shapes import broadcast_to, stack
from mirrored.ops.windows import depthwise_conv


def _filtered(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each channel with each of the (rows, columns, 1, n) `kernels`, giving `channels * n` channels."""
    batch = reshape(widen(images), (-1, *images.shape[-3:]))
    kernels = broadcast_to(cast(kernels, batch.dtype), (*kernels.shape[:2], images.shape[-1], kernels.shape[3]))
    result = depthwise_conv(batch, kernels, padding="same", data_format="channels_last")
    return reshape(result, (*images.shape[:-1], result.shape[-1]))


@operation
def gaussian_blur(
    images: Any, kernel_size: Any = (3, 3), sigma: Any = (1.0, 1.0), data_format: str | None = None
) -> Tensor:
    """Blur images with a Gaussian. `kernel_size` and `sigma` are `(height, width)`, and `sigma` may be a tensor."""
    x = y = as_images(images, data_format)
    for axis, (size, spread) in enumerate(zip(pair("kernel_size", kernel_size), broadcast_to(sigma, 2), strict=True)):
        bell = exp(-0.5 * ((arange(size) - (size - 1) / 2) / spread) ** 2)
        y = _filtered(y, reshape(bell / total(bell), (1, size, 1, 1) if axis else (size, 1, 1, 1)))
    return in_format(rounded_like(y, x), data_format)


@operation
def sobel_edges(images: Any, data_format: str | None = None) -> Tensor:
    """The vertical and the horizontal Sobel gradient of each channel, along a new last axis of size 2."""
    x, down = as_images(images, data_format), np.outer([-1, 0, 1], [1, 2, 1])
    slopes = (_filtered(x, constant(kernel[..., None, None])) for kernel in (down, down.T))
    return rounded_like(stack([in_format(slope, data_format) for slope in slopes], -1), x)
