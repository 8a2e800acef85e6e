"""NumPy views of what a window covers, for the NumPy rules of convolutions and pools. Channels come last."""

from collections.abc import Callable

import numpy as np

from mirrored.graph.tensor import Array
from mirrored.graph.window import Window


def pad_image(x: Array, window: Window, value: float = 0) -> Array:
    if window.padded == window.image:
        return x
    result = np.full((len(x), *window.padded, x.shape[-1]), value, x.dtype)
    interior(result, window)[...] = x
    return result


def interior(padded: Array, window: Window) -> Array:
    return padded[:, *(slice(start, start + size) for start, size in zip(window.before, window.image, strict=True))]


def patch_view(padded: Array, window: Window) -> Array:
    """A view of shape (batch, *the window's positions, *its size, channels)."""
    batch, *spatial, channel = padded.strides
    strides = (batch, *np.multiply(spatial, window.strides), *np.multiply(spatial, window.dilation), channel)
    shape = (len(padded), *window.result, *window.size, padded.shape[-1])
    return np.lib.stride_tricks.as_strided(padded, shape, strides)


def taps(padded: Array, window: Window) -> list[Array]:
    """For each cell of the window, a view of what it covers at every position."""
    patches = patch_view(padded, window)
    return [patches[..., *cell, :] for cell in np.ndindex(window.size)]


def add_taps(tap: Callable[[int], Array], like: Array, window: Window) -> Array:
    """Add each cell's contribution back onto the image that the window slid over."""
    padded = np.zeros((len(like), *window.padded, like.shape[-1]), like.dtype)
    for index, view in enumerate(taps(padded, window)):
        view += tap(index)
    return interior(padded, window)
