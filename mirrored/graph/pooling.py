"""Pools over windows of NHWC images and NDHWC volumes, and their transposes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirrored.graph.primitive import Kind, Primitive, Spec, row_by_row
from mirrored.graph.select import select
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.graph.trace import emit
from mirrored.graph.window import Window
from mirrored.graph.window_views import add_taps, pad_image, taps


def max_pool(x: Tensor, window: Window) -> Tensor:
    """Padding never wins. The node's second result says which cell of the window did, the first in a tie."""
    return _pool(MAX_POOL, x, window)


def sum_pool(x: Tensor, window: Window) -> Tensor:
    return _pool(SUM_POOL, x, window)


def _pool(op: Primitive, x: Tensor, window: Window) -> Tensor:
    """A volume is pooled within each plane, and then along its depth."""
    if window.rank == 2:
        return emit(op, [x], window=window)
    (batch, depth, *plane, channels), width = x.shape, math.prod(window.result[1:])
    planes = emit(op, [reshape(x, (batch * depth, *plane, channels))], window=window.plane)
    pooled = emit(op, [reshape(planes, (batch, depth, width, channels))], window=window.along_depth(width))
    return reshape(pooled, (batch, *window.result, channels))


def average_pool(x: Tensor, window: Window) -> Tensor:
    """Padding is left out of each average."""
    return emit(AVERAGE_POOL, [x], window=window)


def _average_pool(x: Tensor, window: Window) -> list[Tensor]:
    return [sum_pool(x, window) * _shares(window, x.dtype)]


def _shares(window: Window, dtype: str) -> Tensor:
    """One over the number of the image's cells that each window covers, to broadcast against the result."""
    counts = np.ones(())
    for axis in range(window.rank):
        starts = np.arange(window.result[axis]) * window.strides[axis] - window.before[axis]
        counts = counts[..., None] * (np.minimum(starts + window.size[axis], window.image[axis]) - starts.clip(0))
    return constant(1 / (counts.max() if counts.min() == counts.max() else counts[..., None]), dtype)


def _pooled(x: Tensor, *winner: Tensor, window: Window) -> Spec:
    return (len(x), *window.result, x.shape[-1]), x.dtype


def _unpooled(dy: Tensor, *winner: Tensor, window: Window) -> Spec:
    return (len(dy), *window.image, dy.shape[3]), dy.dtype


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


def _max_unpool(dy: Array, winner: Array, window: Window) -> Array:
    return add_taps(lambda index: select(winner == index, dy, np.zeros((), dy.dtype)), dy, dy.shape[3], window)


def _pool_pick(x: Array, winner: Array, window: Window) -> Array:
    cells = np.stack(taps(pad_image(x, window), window))
    return np.take_along_axis(cells, winner[None], axis=0)[0]


def _define(name: str, *rules: Callable[..., Any]) -> Primitive:
    """`rules` are those for the shape, NumPy and the gradient."""
    infer, evaluate, gradient = rules
    return Primitive(name, Kind.KERNEL, infer, evaluate, gradient, axes=row_by_row)


MAX_POOL = _define("max_pool", _max_pool_specs, _max_pool, _max_pool_gradient)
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
SUM_POOL = _define(
    "sum_pool",
    _pooled,
    lambda x, window: sum(taps(pad_image(x, window), window)),
    lambda g, y, x, window: [emit(SUM_UNPOOL, [g], window=window)],
)
SUM_UNPOOL: Primitive = _define(
    "sum_unpool",
    _unpooled,
    lambda dy, window: add_taps(lambda _: dy, dy, dy.shape[3], window),
    lambda g, y, dy, window: [sum_pool(g, window)],
)
# No back end has a kernel for it. It stays whole in a trace so that an exported model can take images of any size.
AVERAGE_POOL = Primitive("average_pool", Kind.KERNEL, _pooled, decomposition=_average_pool)
