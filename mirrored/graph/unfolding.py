"""Convolutions over few channels, as matrix products.

A pixel of such an image is too narrow for the tensor cores' loads, and cuDNN is several times slower there.
Unfolded, a row is a whole patch, which the forward pass and the filters' gradient then share.
"""

import math
from collections.abc import Callable, Sequence

from mirrored.graph import dtypes
from mirrored.graph.products import product
from mirrored.graph.shapes import pad, reshape, slice_axis
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window

_LOAD_BYTES = 16
_LARGEST_PATCH = 160  # 7x7x3 fits. Beyond that the unfolded copy costs more than it saves.


def is_thin(node: Node) -> bool:
    x = node.inputs[0]
    misaligned = x.shape[3] * dtypes.ITEMSIZE[x.dtype] % _LOAD_BYTES != 0
    return misaligned and node.attrs["groups"] == 1 and _patch(x, node.attrs["window"]) <= _LARGEST_PATCH


def _patch(x: Tensor, window: Window) -> int:
    return math.prod(window.size) * x.shape[3]


def _unfold(x: Tensor, window: Window) -> Tensor:
    """A row for each position of the window: its patch, then zeros up to a whole number of loads."""
    unit = _LOAD_BYTES // dtypes.ITEMSIZE[x.dtype]
    width = -(-_patch(x, window) // unit) * unit
    patches = emit("patches", [x], ((len(x), *window.result, width), x.dtype), window=window, width=width)
    return reshape(patches, (-1, width))


def _conv(x: Tensor, filters: Tensor, window: Window, groups: int) -> Sequence[Tensor]:
    rows, count, patch = _unfold(x, window), len(filters), _patch(x, window)
    matrix = pad(reshape(filters, (count, patch)), (count, rows.shape[1]), [range(count), range(patch)])
    return [reshape(product(rows, matrix, (False, True)), (len(x), *window.result, count))]


def _conv_filter_grad(x: Tensor, dy: Tensor, window: Window, groups: int) -> Sequence[Tensor]:
    matrix = product(reshape(dy, (-1, dy.shape[3])), _unfold(x, window), (True, False))
    return [reshape(slice_axis(matrix, 1, range(_patch(x, window))), (dy.shape[3], *window.size, x.shape[3]))]


EXPANSIONS: dict[str, Callable[..., Sequence[Tensor]]] = {"conv": _conv, "conv_filter_grad": _conv_filter_grad}
