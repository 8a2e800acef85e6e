"""Convolutions in which each channel has filters of its own, and their two gradients.

There is no product for tensor cores in them, so they have kernels of their own. Only the rewrites of `convolution.py`
make these primitives, after differentiation. Their filters are (height, width, channels), which is how a layer keeps
them. Where a channel has several filters, it is first repeated for each.
"""

import math

import numpy as np

from mirrored.graph.elementwise import broadcast, cast
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import reshape, transpose
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import add_taps, pad_image, patch_view, taps


def depthwise_conv(x: Tensor, filters: Tensor, window: Window) -> Tensor:
    """A depthwise convolution. Here and in the gradients, filters are (out, height, width, 1)."""
    return emit(DEPTHWISE_CONV, [_repeated(x, len(filters)), _channels_last(filters)], window=window)


def depthwise_input_grad(dy: Tensor, filters: Tensor, window: Window, channels: int) -> Tensor:
    dx = emit(DEPTHWISE_INPUT_GRAD, [dy, _channels_last(filters)], window=window)
    if channels == len(filters):
        return dx
    return cast(reduce("sum", reshape(dx, (*dx.shape[:3], channels, len(filters) // channels)), -1), dx.dtype)


def depthwise_filter_grad(x: Tensor, dy: Tensor, window: Window) -> Tensor:
    gradient = emit(DEPTHWISE_FILTER_GRAD, [_repeated(x, dy.shape[3]), dy], window=window)
    return transpose(reshape(gradient, (*window.size, 1, dy.shape[3])), (3, 0, 1, 2))


def _channels_last(filters: Tensor) -> Tensor:
    """The filters as (height, width, channels). This cancels the transpose that made them of a layer's kernel."""
    return reshape(transpose(filters, (1, 2, 3, 0)), (*filters.shape[1:3], len(filters)))


def _repeated(x: Tensor, channels: int) -> Tensor:
    if channels == x.shape[3]:
        return x
    return reshape(broadcast(reshape(x, (*x.shape, 1)), (*x.shape, channels // x.shape[3])), (*x.shape[:3], channels))


def _conv(x: Array, filters: Array, window: Window) -> Array:
    return np.einsum("nhwrsc,rsc->nhwc", patch_view(pad_image(x, window), window), filters)


def _input_grad(dy: Array, filters: Array, window: Window) -> Array:
    cells = filters.reshape(-1, dy.shape[3])
    return add_taps(lambda index: dy * cells[index], dy, window)


def _filter_grad(x: Array, dy: Array, window: Window) -> Array:
    """Row by row first, since one long running sum would lose precision."""
    by_row = (np.einsum("nhwc,nhwc->nhc", tap, dy) for tap in taps(pad_image(x, window), window))
    return np.reshape([rows.sum((0, 1), np.float64) for rows in by_row], (*window.size, x.shape[3]))


DEPTHWISE_CONV = Primitive(
    "depthwise_conv",
    Kind.KERNEL,
    infer=lambda x, w, window: ((len(x), *window.result, x.shape[3]), x.dtype),
    evaluate=_conv,
    axes="b--- --- b---",
    cost=lambda x, w, y: math.prod(y.shape[:-1]) * w.size,
)
DEPTHWISE_INPUT_GRAD = Primitive(
    "depthwise_input_grad",
    Kind.KERNEL,
    infer=lambda dy, w, window: ((len(dy), *window.image, dy.shape[3]), dy.dtype),
    evaluate=_input_grad,
    axes="b--- --- b---",
    cost=lambda dy, w, dx: math.prod(dy.shape[:-1]) * w.size,
)
DEPTHWISE_FILTER_GRAD = Primitive(
    "depthwise_filter_grad",
    Kind.KERNEL,
    infer=lambda x, dy, window: ((*window.size, x.shape[3]), x.dtype),
    evaluate=_filter_grad,
    axes="b--- b--- ---",
    cost=lambda x, dy, dw: math.prod(dy.shape[:-1]) * dw.size,
)
