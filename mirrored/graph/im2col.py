"""Convolutions as matrix products, in which a row is the patch under one position of the window (im2col).

That pays in two cases. For a window of one cell, the image is that matrix already. And with few channels, a pixel is
too narrow for the tensor cores' loads, and cuDNN is several times slower. The forward pass and the filters' gradient
then share the copy. Either way the other matrix is the kernel as a layer keeps it, so nothing is transposed.

Only the rewrites of `convolution.py` come here, after differentiation.
"""

import math

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.primitive import Kind, Primitive, row_by_row
from mirrored.graph.shapes import pad, reshape, slice_axis, transpose
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import pad_image, patch_view

_LOAD_BYTES = 16
_MOST_COPIED = 160  # values for each pixel of the image. 7x7x3 fits; beyond, the copy costs more than it saves.
_LARGEST_PATCH = 2048  # which the kernel can hold in shared memory


def is_pointwise(window: Window) -> bool:
    return max(*window.size, *window.strides) == 1 and window.padded == window.image


def is_worth_copying(x: Tensor, window: Window) -> bool:
    patch, is_misaligned = _patch_size(x, window), x.shape[-1] * dtypes.ITEMSIZE[x.dtype] % _LOAD_BYTES != 0
    is_thin = is_misaligned and patch <= min(_MOST_COPIED * math.prod(window.strides), _LARGEST_PATCH)
    return is_thin or is_pointwise(window)


def conv(x: Tensor, filters: Tensor, window: Window) -> Tensor:
    """A convolution as a matmul. Here and in the gradients, filters are (out, *window, in)."""
    rows, matrix = _rows(x, window), _matrix(filters)
    matrix = pad(matrix, (rows.shape[1], len(filters)), list(map(range, matrix.shape)))
    return reshape(stacked_matmul(rows, matrix), (len(x), *window.result, len(filters)))


def pointwise_input_grad(dy: Tensor, filters: Tensor) -> Tensor:
    return reshape(stacked_matmul(_pixels(dy), _matrix(filters), (False, True)), (*dy.shape[:-1], filters.shape[-1]))


def filter_grad(x: Tensor, dy: Tensor, window: Window) -> Tensor:
    matrix = slice_axis(stacked_matmul(_rows(x, window), _pixels(dy), (True, False)), 0, range(_patch_size(x, window)))
    return transpose(reshape(matrix, (*window.size, x.shape[-1], dy.shape[-1])), (-1, *range(x.ndim - 1)))


def _patch_size(x: Tensor, window: Window) -> int:
    return math.prod(window.size) * x.shape[-1]


def _pixels(x: Tensor) -> Tensor:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _matrix(filters: Tensor) -> Tensor:
    """The filters as a matrix. This cancels the transpose that made them of a layer's kernel."""
    return _pixels(transpose(filters, (*range(1, filters.ndim), 0)))


def _rows(x: Tensor, window: Window) -> Tensor:
    return _pixels(x if is_pointwise(window) else patches(x, window))


def patches(x: Tensor, window: Window) -> Tensor:
    """An image with a pixel for each position of the window: its patch, then zeros up to a whole number of loads."""
    unit = _LOAD_BYTES // dtypes.ITEMSIZE[x.dtype]
    return emit(PATCHES, [x], window=window, width=-(-_patch_size(x, window) // unit) * unit)


def _patches(x: Array, window: Window, width: int) -> Array:
    rows, size = np.zeros((len(x), *window.result, width), x.dtype), math.prod(window.size) * x.shape[-1]
    rows[..., :size] = patch_view(pad_image(x, window), window).reshape(*rows.shape[:-1], size)
    return rows


PATCHES = Primitive(
    "patches",
    Kind.KERNEL,
    infer=lambda x, window, width: ((len(x), *window.result, width), x.dtype),
    evaluate=_patches,
    axes=row_by_row,
)
