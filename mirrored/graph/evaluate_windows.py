"""Convolutions and pools in NumPy. Images are NHWC, and filters (out, height, width, in)."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mirrored.graph.select import select
from mirrored.graph.tensor import Array
from mirrored.graph.window import Window

_PATCH_ELEMENTS = 1 << 17  # unfolded at a time: enough for BLAS, little enough to stay in cache


def _padded(x: Array, window: Window, value: float = 0) -> Array:
    if window.padded == window.image:
        return x
    result = np.full((len(x), *window.padded, x.shape[3]), value, x.dtype)
    _interior(result, window)[...] = x
    return result


def _interior(padded: Array, window: Window) -> Array:
    (top, left), (height, width) = window.before, window.image
    return padded[:, top : top + height, left : left + width]


def _patches(padded: Array, window: Window) -> Array:
    """A view of shape (batch, rows, columns, window height, window width, channels)."""
    batch, row, column, channel = padded.strides
    (down, across), (tall, wide) = window.strides, window.dilation
    strides = (batch, row * down, column * across, row * tall, column * wide, channel)
    shape = (len(padded), *window.result, *window.size, padded.shape[3])
    return np.lib.stride_tricks.as_strided(padded, shape, strides)


def _taps(padded: Array, window: Window) -> list[Array]:
    """For each cell of the window, a view of what it covers at every position."""
    patches = _patches(padded, window)
    return [patches[:, :, :, i, j] for i, j in np.ndindex(window.size)]


def _spread(tap: Callable[[int], Array], like: Array, channels: int, window: Window) -> Array:
    """Add each cell's contribution back onto the image that the window slid over."""
    padded = np.zeros((len(like), *window.padded, channels), like.dtype)
    for index, view in enumerate(_taps(padded, window)):
        view += tap(index)
    return _interior(padded, window)


def _chunks(batch: int, channels: int, window: Window) -> Iterator[slice]:
    step = max(1, _PATCH_ELEMENTS // int(np.prod((*window.result, *window.size, channels))))
    return (slice(start, start + step) for start in range(0, batch, step))


def _unfold(x: Array, window: Window, groups: int) -> Array:
    """(groups, positions, a patch's values): the matrices that turn a convolution into a product."""
    patches = _patches(_padded(x, window), window)
    patches = patches.reshape(*patches.shape[:5], groups, -1)
    return np.moveaxis(patches, 5, 0).reshape(groups, int(np.prod(patches.shape[:3])), -1)


def _by_group(y: Array, groups: int) -> Array:
    return y.reshape(-1, groups, y.shape[3] // groups).swapaxes(0, 1)


def _conv(x: Array, filters: Array, window: Window, groups: int) -> Array:
    y = np.empty((len(x), *window.result, len(filters)), x.dtype)
    matrices = filters.reshape(groups, len(filters) // groups, -1).mT
    for rows in _chunks(len(x), x.shape[3], window):
        np.matmul(_unfold(x[rows], window, groups), matrices, out=_by_group(y[rows], groups))
    return y


def _conv_input_grad(dy: Array, filters: Array, window: Window, groups: int) -> Array:
    channels = filters.shape[3] * groups
    matrices = filters.reshape(groups, len(filters) // groups, -1, filters.shape[3])
    matrices = np.ascontiguousarray(np.moveaxis(matrices, 2, 0))
    dx = np.empty((len(dy), *window.image, channels), dy.dtype)
    for rows in _chunks(len(dy), channels, window):
        part = dy[rows]
        taps = (_by_group(part, groups) @ matrices).swapaxes(1, 2).reshape(-1, *part.shape[:3], channels)
        dx[rows] = _spread(taps.__getitem__, part, channels, window)
    return dx


def _conv_filter_grad(x: Array, dy: Array, window: Window, groups: int) -> Array:
    total = np.zeros((dy.shape[3], *window.size, x.shape[3] // groups), x.dtype)
    for rows in _chunks(len(x), x.shape[3], window):
        total += (_by_group(dy[rows], groups).mT @ _unfold(x[rows], window, groups)).reshape(total.shape)
    return total


def _padded_patches(x: Array, window: Window, width: int) -> Array:
    rows = np.zeros((len(x), *window.result, width), x.dtype)
    for index, tap in enumerate(_taps(_padded(x, window), window)):
        rows[..., index * x.shape[3] : (index + 1) * x.shape[3]] = tap
    return rows


def _max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    first, *others = _taps(_padded(x, window, -np.inf), window)
    best, winner = first.copy(), np.zeros(first.shape, np.min_scalar_type(len(others)))
    for index, tap in enumerate(others, 1):
        np.maximum(winner, (tap > best) * winner.dtype.type(index), out=winner)
        np.maximum(best, tap, out=best)
    return best, winner


def _max_unpool(dy: Array, winner: Array, window: Window) -> Array:
    return _spread(lambda index: select(winner == index, dy, np.zeros((), dy.dtype)), dy, dy.shape[3], window)


def _pool_pick(x: Array, winner: Array, window: Window) -> Array:
    taps = np.stack(_taps(_padded(x, window), window))
    return np.take_along_axis(taps, winner[None], axis=0)[0]


RULES: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_filter_grad": _conv_filter_grad,
    "patches": _padded_patches,
    "max_pool": _max_pool,
    "max_unpool": _max_unpool,
    "pool_pick": _pool_pick,
    "sum_pool": lambda x, window: sum(_taps(_padded(x, window), window)),
    "sum_unpool": lambda dy, window: _spread(lambda _: dy, dy, dy.shape[3], window),
}
