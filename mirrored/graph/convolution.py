"""Convolutions of images and volumes, and their two gradients. Channels come last, and filters are (out, *window, in).

Four kinds are rewritten before they reach a library:

- Those with one channel a group become the primitives of `depthwise.py`.
- Those with a window of one cell, or with few channels, become the matrix products of `im2col.py`. If such a
  window is large and strided, `folding.py` widens the pixels instead.
- Others in half precision get their channels padded to whole loads. cuDNN would do that anew in each direction.
- cuDNN accepts uneven padding, but some of its kernels then return a wrong filter gradient, with no error. So the
  excess becomes a `pad`.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mirrored.graph import depthwise, dtypes, folding, im2col, volumes
from mirrored.graph.primitive import Kind, Labels, Primitive
from mirrored.graph.shapes import pad, slice_
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import interior, pad_image, patch_view, taps

_PATCH_ELEMENTS = 1 << 17  # that NumPy unfolds at a time: enough for BLAS, little enough to stay in cache
_HALVES_A_LOAD = 8
_DEPTHWISE = {2: depthwise, 3: volumes}  # by the window's rank


def conv(x: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    return emit(CONV, [x, filters], window=window, groups=groups)


def conv_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    """The transposed convolution."""
    return emit(CONV_INPUT_GRAD, [dy, filters], window=window, groups=groups)


def conv_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int = 1) -> Tensor:
    return emit(CONV_FILTER_GRAD, [x, dy], window=window, groups=groups)


# NumPy rules


def _chunks(batch: int, channels: int, window: Window) -> Iterator[tuple[slice, list[slice]]]:
    """Cut the work to fit the cache: a few samples at a time, and all their result or each plane of a large one."""
    step = _PATCH_ELEMENTS // max(1, math.prod((*window.result, *window.size, channels)))
    parts = [slice(None)] if step or window.rank == 2 else [slice(at, at + 1) for at in range(window.result[0])]
    return ((slice(start, start + max(step, 1)), parts) for start in range(0, batch, max(step, 1)))


def _unfold(patches: Array, window: Window, groups: int) -> Array:
    """(groups, positions, a patch's values): the matrices that turn a convolution into a product."""
    grouped = np.moveaxis(patches.reshape(*patches.shape[:-1], groups, -1), -2, 0)
    return grouped.reshape(groups, math.prod(patches.shape[: 1 + window.rank]), -1)


def _by_group(y: Array, groups: int) -> Array:
    return y.reshape(-1, groups, y.shape[-1] // groups).swapaxes(0, 1)


def _conv(x: Array, filters: Array, window: Window, groups: int) -> Array:
    y = np.empty((len(x), *window.result, len(filters)), x.dtype)
    matrices = filters.reshape(groups, len(filters) // groups, -1).mT
    for rows, parts in _chunks(len(x), x.shape[-1], window):
        patches = patch_view(pad_image(x[rows], window), window)
        for part in parts:
            np.matmul(_unfold(patches[:, part], window, groups), matrices, out=_by_group(y[rows, part], groups))
    return y


def _conv_input_grad(dy: Array, filters: Array, window: Window, groups: int) -> Array:
    channels = filters.shape[-1] * groups
    matrices = filters.reshape(groups, len(filters) // groups, -1, filters.shape[-1])
    matrices = np.ascontiguousarray(np.moveaxis(matrices, 2, 0))
    dx = np.empty((len(dy), *window.image, channels), dy.dtype)
    for rows, parts in _chunks(len(dy), channels, window):
        padded = np.zeros((len(dy[rows]), *window.padded, channels), dy.dtype)
        views = taps(padded, window)
        for part in parts:
            cells = (_by_group(dy[rows, part], groups) @ matrices).swapaxes(1, 2)
            for view, cell in zip(views, cells.reshape(-1, *views[0][:, part].shape), strict=True):
                view[:, part] += cell
        dx[rows] = interior(padded, window)
    return dx


def _conv_filter_grad(x: Array, dy: Array, window: Window, groups: int) -> Array:
    total = np.zeros((dy.shape[-1], *window.size, x.shape[-1] // groups), x.dtype)
    for rows, parts in _chunks(len(x), x.shape[-1], window):
        patches = patch_view(pad_image(x[rows], window), window)
        for part in parts:
            product = _by_group(dy[rows, part], groups).mT @ _unfold(patches[:, part], window, groups)
            total += product.reshape(total.shape)
    return total


# Rewrites


def _even(window: Window) -> Window:
    """The same window over an image that has the excess padding in it."""
    shared = tuple(map(min, window.before, window.after))
    image = tuple(size - 2 * margin for size, margin in zip(window.padded, shared, strict=True))
    return Window(image, window.size, window.strides, window.dilation, shared, shared)


def _unpadded_part(x: Tensor, window: Window) -> list[range]:
    """Where the original image lies in that of `_even(window)`."""
    starts = (before - shared for before, shared in zip(window.before, _even(window).before, strict=True))
    spans = (range(start, start + size) for start, size in zip(starts, window.image, strict=True))
    return [range(len(x)), *spans, range(x.shape[-1])]


def _with_excess_padding(x: Tensor, window: Window) -> Tensor:
    return pad(x, (len(x), *_even(window).image, x.shape[-1]), _unpadded_part(x, window))


def _has_odd_channels(like: Tensor, groups: int, *channels: int) -> bool:
    return groups == 1 and like.dtype in dtypes.HALF_PRECISION and any(count % _HALVES_A_LOAD for count in channels)


def _widened(x: Tensor, axes: tuple[int, ...] = (-1,)) -> Tensor:
    """Pad these axes with zeros, to a whole number of 16-byte loads."""
    shape = list(x.shape)
    for axis in axes:
        shape[axis] += -shape[axis] % _HALVES_A_LOAD
    return pad(x, tuple(shape), list(map(range, x.shape)))


def _narrowed(x: Tensor, first: int, last: int) -> Tensor:
    """Undo `_widened`: slice the first and last axes to these sizes."""
    return slice_(x, list(map(range, (first, *x.shape[1:-1], last))))


def _rewrite_conv(x: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if x.shape[-1] == groups > 1:
        return [_DEPTHWISE[window.rank].depthwise_conv(x, filters, window)]
    if groups == 1 and folding.is_worth_folding(x, window):
        image, over = folding.folded(x, window)
        return [conv(image, folding.folded_filters(filters, window, image.shape[-1]), over)]
    if groups == 1 and im2col.is_worth_copying(x, window):
        return [im2col.conv(x, filters, window)]
    if _has_odd_channels(x, groups, x.shape[-1], len(filters)):
        return [_narrowed(conv(_widened(x), _widened(filters, (0, -1)), window), len(x), len(filters))]
    if window.before != window.after:
        return [conv(_with_excess_padding(x, window), filters, _even(window), groups)]
    return None


def _rewrite_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if filters.shape[-1] == 1 < groups:
        return [_DEPTHWISE[window.rank].depthwise_input_grad(dy, filters, window, groups)]
    if groups == 1 and im2col.is_pointwise(window):
        return [im2col.pointwise_input_grad(dy, filters)]
    if _has_odd_channels(dy, groups, filters.shape[-1], len(filters)):
        dx = conv_input_grad(_widened(dy), _widened(filters, (0, -1)), window)
        return [_narrowed(dx, len(dy), filters.shape[-1])]
    if window.before == window.after:
        return None
    dx = conv_input_grad(dy, filters, _even(window), groups)
    return [slice_(dx, _unpadded_part(dx, window))]


def _rewrite_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if x.shape[-1] == groups > 1:
        return [_DEPTHWISE[window.rank].depthwise_filter_grad(x, dy, window)]
    if groups == 1 and folding.is_worth_folding(x, window):
        image, over = folding.folded(x, window)
        return [folding.unfolded_filters(conv_filter_grad(image, dy, over), window, x.shape[-1])]
    if groups == 1 and im2col.is_worth_copying(x, window):
        return [im2col.filter_grad(x, dy, window)]
    if _has_odd_channels(x, groups, x.shape[-1], dy.shape[-1]):
        return [_narrowed(conv_filter_grad(_widened(x), _widened(dy), window), dy.shape[-1], x.shape[-1])]
    if window.before != window.after:
        return [conv_filter_grad(_with_excess_padding(x, window), dy, _even(window), groups)]
    return None


def _axes(firsts: str, window: Window, **_: Any) -> list[Labels]:
    """Only the batch can be split. `firsts` labels the first axis of each operand and of the result."""
    return [first + "-" * (window.rank + 1) for first in firsts]


CONV = Primitive(
    "conv",
    Kind.LIBRARY,
    infer=lambda x, w, window, groups: ((len(x), *window.result, len(w)), x.dtype),
    evaluate=_conv,
    gradient=lambda g, y, x, w, **how: (conv_input_grad(g, w, **how), conv_filter_grad(x, g, **how)),
    axes=lambda *_, **how: _axes("b-b", **how),
    cost=lambda x, w, y: math.prod(y.shape[:-1]) * w.size,
    rewrite=_rewrite_conv,
)
CONV_INPUT_GRAD = Primitive(
    "conv_input_grad",
    Kind.LIBRARY,
    infer=lambda dy, w, window, groups: ((len(dy), *window.image, w.shape[-1] * groups), dy.dtype),
    evaluate=_conv_input_grad,
    gradient=lambda g, y, dy, w, **how: (conv(g, w, **how), conv_filter_grad(g, dy, **how)),
    axes=lambda *_, **how: _axes("b-b", **how),
    cost=lambda dy, w, dx: math.prod(dy.shape[:-1]) * w.size,
    rewrite=_rewrite_input_grad,
)
CONV_FILTER_GRAD = Primitive(
    "conv_filter_grad",
    Kind.LIBRARY,
    infer=lambda x, dy, window, groups: ((dy.shape[-1], *window.size, x.shape[-1] // groups), x.dtype),
    evaluate=_conv_filter_grad,
    gradient=lambda g, y, x, dy, **how: (conv_input_grad(dy, g, **how), conv(x, g, **how)),
    axes=lambda *_, **how: _axes("bb-", **how),
    cost=lambda x, dy, dw: math.prod(dy.shape[:-1]) * dw.size,
    rewrite=_rewrite_filter_grad,
)
