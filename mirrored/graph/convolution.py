"""Convolutions and their two gradients. Images are NHWC, and filters (out, height, width, in).

A window with a depth as well picks the primitives of `volumes.py`.

Three kinds are rewritten before they reach a library:

- Those with one channel a group become the primitives of `depthwise.py`.
- With few channels, a pixel is too narrow for the tensor cores' loads, and cuDNN is several times slower. After
  im2col a row is a whole patch, which the forward pass and the filters' gradient then share.
- cuDNN accepts uneven padding, but some of its kernels then return a wrong filter gradient, with no error. So the
  excess becomes a `pad`.
"""

import math
from collections.abc import Iterator

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.depthwise import depthwise_conv, depthwise_filter_grad, depthwise_input_grad
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.primitive import PRIMITIVES, Kind, Primitive, row_by_row
from mirrored.graph.shapes import pad, reshape, slice_, slice_axis
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import add_taps, pad_image, patch_view, taps

_LOAD_BYTES = 16
_LARGEST_PATCH = 160  # 7x7x3 fits. Beyond that, im2col's copy costs more than it saves.
_PATCH_ELEMENTS = 1 << 17  # that NumPy unfolds at a time: enough for BLAS, little enough to stay in cache


def conv(x: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    return emit(_in_rank(CONV, window), [x, filters], window=window, groups=groups)


def conv_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
    """The transposed convolution."""
    return emit(_in_rank(CONV_INPUT_GRAD, window), [dy, filters], window=window, groups=groups)


def conv_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int = 1) -> Tensor:
    return emit(_in_rank(CONV_FILTER_GRAD, window), [x, dy], window=window, groups=groups)


def _in_rank(op: Primitive, window: Window) -> Primitive:
    return op if window.rank == 2 else PRIMITIVES[f"{op.name}_3d"]


# NumPy rules


def _chunks(batch: int, channels: int, window: Window) -> Iterator[slice]:
    step = max(1, _PATCH_ELEMENTS // int(np.prod((*window.result, *window.size, channels))))
    return (slice(start, start + step) for start in range(0, batch, step))


def _unfold(x: Array, window: Window, groups: int) -> Array:
    """(groups, positions, a patch's values): the matrices that turn a convolution into a product."""
    patches = patch_view(pad_image(x, window), window)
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
        cells = (_by_group(part, groups) @ matrices).swapaxes(1, 2).reshape(-1, *part.shape[:3], channels)
        dx[rows] = add_taps(cells.__getitem__, part, channels, window)
    return dx


def _conv_filter_grad(x: Array, dy: Array, window: Window, groups: int) -> Array:
    total = np.zeros((dy.shape[3], *window.size, x.shape[3] // groups), x.dtype)
    for rows in _chunks(len(x), x.shape[3], window):
        total += (_by_group(dy[rows], groups).mT @ _unfold(x[rows], window, groups)).reshape(total.shape)
    return total


def _padded_patches(x: Array, window: Window, width: int) -> Array:
    rows = np.zeros((len(x), *window.result, width), x.dtype)
    for index, tap in enumerate(taps(pad_image(x, window), window)):
        rows[..., index * x.shape[3] : (index + 1) * x.shape[3]] = tap
    return rows


# Rewrites


def _patch_size(x: Tensor, window: Window) -> int:
    return math.prod(window.size) * x.shape[3]


def _is_thin(x: Tensor, window: Window, groups: int) -> bool:
    misaligned = x.shape[3] * dtypes.ITEMSIZE[x.dtype] % _LOAD_BYTES != 0
    return misaligned and groups == 1 and _patch_size(x, window) <= _LARGEST_PATCH


def _im2col(x: Tensor, window: Window) -> Tensor:
    """A row for each position of the window: its patch, then zeros up to a whole number of loads."""
    unit = _LOAD_BYTES // dtypes.ITEMSIZE[x.dtype]
    width = -(-_patch_size(x, window) // unit) * unit
    return reshape(emit(PATCHES, [x], window=window, width=width), (-1, width))


def _even(window: Window) -> Window:
    """The same window over an image that has the excess padding in it."""
    shared = min(window.before[0], window.after[0]), min(window.before[1], window.after[1])
    image = window.padded[0] - 2 * shared[0], window.padded[1] - 2 * shared[1]
    return Window(image, window.size, window.strides, window.dilation, shared, shared)


def _unpadded_part(x: Tensor, window: Window) -> list[range]:
    """Where the original image lies in that of `_even(window)`."""
    starts = (before - shared for before, shared in zip(window.before, _even(window).before, strict=True))
    rows, columns = (range(start, start + size) for start, size in zip(starts, window.image, strict=True))
    return [range(len(x)), rows, columns, range(x.shape[3])]


def _with_excess_padding(x: Tensor, window: Window) -> Tensor:
    return pad(x, (len(x), *_even(window).image, x.shape[3]), _unpadded_part(x, window))


def _rewrite_conv(x: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if x.shape[3] == groups > 1:
        return [depthwise_conv(x, filters, window)]
    if _is_thin(x, window, groups):
        rows, count, patch = _im2col(x, window), len(filters), _patch_size(x, window)
        matrix = pad(reshape(filters, (count, patch)), (count, rows.shape[1]), [range(count), range(patch)])
        return [reshape(stacked_matmul(rows, matrix, (False, True)), (len(x), *window.result, count))]
    if window.before != window.after:
        return [conv(_with_excess_padding(x, window), filters, _even(window), groups)]
    return None


def _rewrite_input_grad(dy: Tensor, filters: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if filters.shape[3] == 1 < groups:
        return [depthwise_input_grad(dy, filters, window, groups)]
    if window.before == window.after:
        return None
    dx = conv_input_grad(dy, filters, _even(window), groups)
    return [slice_(dx, _unpadded_part(dx, window))]


def _rewrite_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int) -> list[Tensor] | None:
    if x.shape[3] == groups > 1:
        return [depthwise_filter_grad(x, dy, window)]
    if _is_thin(x, window, groups):
        matrix = stacked_matmul(reshape(dy, (-1, dy.shape[3])), _im2col(x, window), (True, False))
        return [reshape(slice_axis(matrix, 1, range(_patch_size(x, window))), (dy.shape[3], *window.size, x.shape[3]))]
    if window.before != window.after:
        return [conv_filter_grad(_with_excess_padding(x, window), dy, _even(window), groups)]
    return None


CONV = Primitive(
    "conv",
    Kind.LIBRARY,
    infer=lambda x, w, window, groups: ((len(x), *window.result, len(w)), x.dtype),
    evaluate=_conv,
    gradient=lambda g, y, x, w, **how: (conv_input_grad(g, w, **how), conv_filter_grad(x, g, **how)),
    axes="b--- ---- b---",
    cost=lambda x, w, y: math.prod(y.shape[:-1]) * w.size,
    rewrite=_rewrite_conv,
)
CONV_INPUT_GRAD = Primitive(
    "conv_input_grad",
    Kind.LIBRARY,
    infer=lambda dy, w, window, groups: ((len(dy), *window.image, w.shape[-1] * groups), dy.dtype),
    evaluate=_conv_input_grad,
    gradient=lambda g, y, dy, w, **how: (conv(g, w, **how), conv_filter_grad(g, dy, **how)),
    axes="b--- ---- b---",
    cost=lambda dy, w, dx: math.prod(dy.shape[:-1]) * w.size,
    rewrite=_rewrite_input_grad,
)
CONV_FILTER_GRAD = Primitive(
    "conv_filter_grad",
    Kind.LIBRARY,
    infer=lambda x, dy, window, groups: ((dy.shape[-1], *window.size, x.shape[-1] // groups), x.dtype),
    evaluate=_conv_filter_grad,
    gradient=lambda g, y, x, dy, **how: (conv_input_grad(dy, g, **how), conv(x, g, **how)),
    axes="b--- b--- ----",
    cost=lambda x, dy, dw: math.prod(dy.shape[:-1]) * dw.size,
    rewrite=_rewrite_filter_grad,
)
# Only the rewrites make this one, after differentiation.
PATCHES = Primitive(
    "patches",
    Kind.KERNEL,
    infer=lambda x, window, width: ((len(x), *window.result, width), x.dtype),
    evaluate=_padded_patches,
    axes=row_by_row,
)
