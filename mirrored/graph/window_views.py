"""NumPy views of what a window covers, for the NumPy rules of convolutions and pools. Images are NHWC."""

from collections.abc import Callable

import numpy as np

from mirrored.graph.tensor import Array
from mirrored.graph.window import Window


def pad_image(x: Array, window: Window, value: float = 0) -> Array:
    if window.padded == window.image:
        return x
    result = np.full((len(x), *window.padded, x.shape[3]), value, x.dtype)
    _interior(result, window)[...] = x
    return result


def _interior(padded: Array, window: Window) -> Array:
    (top, left), (height, width) = window.before, window.image
    return padded[:, top : top + height, left : left + width]


def patch_view(padded: Array, window: Window) -> Array:
    """A view of shape (batch, rows, columns, window height, window width, channels)."""
    batch, row, column, channel = padded.strides
    (down, across), (tall, wide) = window.strides, window.dilation
    strides = (batch, row * down, column * across, row * tall, column * wide, channel)
    shape = (len(padded), *window.result, *window.size, padded.shape[3])
    return np.lib.stride_tricks.as_strided(padded, shape, strides)


def taps(padded: Array, window: Window) -> list[Array]:
    """For each cell of the window, a view of what it covers at every position."""
    patches = patch_view(padded, window)
    return [patches[:, :, :, i, j] for i, j in np.ndindex(window.size)]


def add_taps(tap: Callable[[int], Array], like: Array, channels: int, window: Window) -> Array:
    """Add each cell's contribution back onto the image that the window slid over."""
    padded = np.zeros((len(like), *window.padded, channels), like.dtype)
    for index, view in enumerate(taps(padded, window)):
        view += tap(index)
    return _interior(padded, window)
