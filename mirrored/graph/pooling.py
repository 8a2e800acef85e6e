"""Pools over windows of NHWC images and NDHWC volumes, and their transposes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.primitive import Kind, Primitive, Spec, row_by_row, widen_array
from mirrored.graph.select import select
from mirrored.graph.tensor import Array, Tensor
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import add_taps, pad_image, taps


def max_pool(x: Tensor, window: Window) -> Tensor:
    """Max pooling, which ignores the padding. The node's second result is the index of each window's first maximum."""
    return emit(MAX_POOL, [x], window=window)


def average_pool(x: Tensor, window: Window) -> Tensor:
    """Average pooling, which leaves the padding out of each average."""
    return emit(AVERAGE_POOL, [x], window=window)


def _shares(window: Window, like: Array) -> Array:
    """One over the number of the image's cells that each window covers, to broadcast against the result."""
    counts = np.ones((), like.dtype)
    for axis in range(window.rank):
        starts = np.arange(window.result[axis]) * window.strides[axis] - window.before[axis]
        covered = np.minimum(starts + window.size[axis], window.image[axis]) - starts.clip(0)
        counts = counts[..., None] * covered.astype(like.dtype)
    return 1 / counts[..., None]


def _average_unpool(dy: Array, window: Window) -> Array:
    share = dy * _shares(window, dy)
    return add_taps(lambda _: share, dy, window)


def _pooled(x: Tensor, *winner: Tensor, window: Window) -> Spec:
    return (len(x), *window.result, x.shape[-1]), x.dtype


def _unpooled(dy: Tensor, *winner: Tensor, window: Window) -> Spec:
    return (len(dy), *window.image, dy.shape[-1]), dy.dtype


def _max_pool_specs(x: Tensor, window: Window) -> list[Spec]:
    shape, dtype = _pooled(x, window=window)
    return [(shape, dtype), (shape, "uint8" if math.prod(window.size) <= 256 else "int32")]


def _max_pool_gradient(g: Tensor, y: Tensor, x: Tensor, window: Window) -> list[Tensor]:
    assert y.node is not None
    return [emit(MAX_UNPOOL, [g, y.node.outputs[1]], window=window)]


def _max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    first, *others = taps(pad_image(x, window, -np.inf), window)
    best, winner = first.copy(), np.zeros(first.shape, np.min_scalar_type(len(others)))
    for index, tap in enumerate(others, 1):
        np.maximum(winner, (tap > best) * winner.dtype.type(index), out=winner)
        np.maximum(best, tap, out=best)
    return best, winner


def _rectified_max_pool(x: Array, bias: Array, window: Window, dtype: str) -> tuple[Array, Array]:
    rounded = (x + bias).astype(dtypes.to_numpy(dtype), copy=False)
    return _max_pool(np.maximum(widen_array(rounded), 0), window)


def _max_unpool(dy: Array, winner: Array, window: Window) -> Array:
    return add_taps(lambda index: select(winner == index, dy, np.zeros((), dy.dtype)), dy, window)


def _pool_pick(x: Array, winner: Array, window: Window) -> Array:
    cells = np.stack(taps(pad_image(x, window), window))
    return np.take_along_axis(cells, winner[None], axis=0)[0]


def _define(name: str, *rules: Callable[..., Any]) -> Primitive:
    """Register a pooling primitive. `rules` are its shape rule, NumPy rule and gradient."""
    infer, evaluate, gradient = rules
    return Primitive(name, Kind.KERNEL, infer, evaluate, gradient, axes=row_by_row)


MAX_POOL = _define("max_pool", _max_pool_specs, _max_pool, _max_pool_gradient)
# `max_pool(relu(x + bias))` in one pass. The compiler makes it after differentiation. `dtype` is that of `x`.
RECTIFIED_MAX_POOL = Primitive(
    "rectified_max_pool",
    Kind.KERNEL,
    infer=lambda x, bias, window, dtype: _max_pool_specs(x, window),
    evaluate=_rectified_max_pool,
    axes=lambda x, bias, *results, **_: [*row_by_row(x), "-", *row_by_row(*results)],
)
MAX_UNPOOL: Primitive = _define(
    "max_unpool",
    _unpooled,
    _max_unpool,
    lambda g, y, dy, winner, window: (emit(POOL_PICK, [g, winner], window=window), None),
)
# Takes the cells that won another tensor's `max_pool`. Only second derivatives need it.
POOL_PICK: Primitive = _define(
    "pool_pick",
    _pooled,
    _pool_pick,
    lambda g, y, x, winner, window: (emit(MAX_UNPOOL, [g, winner], window=window), None),
)
AVERAGE_POOL = _define(
    "average_pool",
    _pooled,
    lambda x, window: sum(taps(pad_image(x, window), window)) * _shares(window, x),
    lambda g, y, x, window: [emit(AVERAGE_UNPOOL, [g], window=window)],
)
AVERAGE_UNPOOL: Primitive = _define(
    "average_unpool", _unpooled, _average_unpool, lambda g, y, dy, window: [average_pool(g, window)]
)
