"""Scaled dot-product attention on (batch, time, heads, size) tensors.

It is a primitive, with a primitive for its gradient, because a fused kernel cannot be recovered from the
pieces. Its decomposition serves wherever a device has no such kernel, and for higher derivatives.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import apply, cast, where
from mirrored.graph.matmul import product
from mirrored.graph.normalization import softmax, widen
from mirrored.graph.primitive import Kind, Primitive, Spec, row_by_row
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import transpose
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace, emit, emit_many

_HIDDEN = -1e30  # finite, so that a row with every key hidden has no NaN


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> Tensor:
    """softmax(scale q k') v, with no mask but the causal one. The three have one dtype."""
    if current_trace() is None or q.dtype not in dtypes.HALVES:
        return weighted_values(attention_weights(q, k, scale, causal), v)
    return emit(ATTENTION, [q, k, v], scale=scale, causal=causal)


def attention_weights(q: Tensor, k: Tensor, scale: float, causal: bool = False, mask: Tensor | None = None) -> Tensor:
    """(batch, heads, queries, keys), in at least float32. Weights are zero wherever `mask` is false."""
    scores = _scores(q, k, scale, causal)
    if mask is None:
        return softmax(scores)
    return where(mask, softmax(where(mask, scores, _HIDDEN)), 0)


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return _swap(product(cast(weights, v.dtype), _swap(v)))


def _swap(x: Tensor) -> Tensor:
    return transpose(x, (0, 2, 1, 3))


def _scores(q: Tensor, k: Tensor, scale: float, causal: bool) -> Tensor:
    scores = product(_swap(q), _swap(k), (False, True), dtypes.widened(q.dtype)) * scale
    if not causal:
        return scores
    queries = table((q.shape[1], 1), "int32", lambda: np.arange(q.shape[1]))
    keys = table((k.shape[1],), "int32", lambda: np.arange(k.shape[1]))
    return where(queries >= keys, scores, 2 * _HIDDEN)


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Sequence[Tensor]:
    """The result, and the logarithm of each softmax's denominator."""
    scores = _scores(q, k, scale, causal)
    top = reduce("max", scores, -1, keepdims=True)
    log_total = top + apply("log", reduce("sum", apply("exp", scores - top), -1, keepdims=True))
    return weighted_values(apply("exp", scores - log_total), v), log_total


def _backward(*inputs: Tensor, scale: float, causal: bool) -> Sequence[Tensor]:
    q, k, v, y, log_total, dy = inputs
    weights = apply("exp", _scores(q, k, scale, causal) - log_total)
    expected = _swap(reduce("sum", widen(dy) * widen(y), -1, keepdims=True))
    d_weights = product(_swap(dy), _swap(v), (False, True), weights.dtype)
    d_scores = cast(weights * (d_weights - expected) * scale, q.dtype)
    dq = product(d_scores, _swap(k))
    dk = product(d_scores, _swap(q), (True, False))
    dv = product(cast(weights, v.dtype), _swap(dy), (True, False))
    return _swap(dq), _swap(dk), _swap(dv)


def _specs(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> list[Spec]:
    batch, time, heads, _ = q.shape
    return [((batch, time, heads, v.shape[3]), q.dtype), ((batch, heads, time, 1), "float32")]


def _gradient(g: Tensor, y: Tensor, *operands: Tensor, **attrs: Any) -> Sequence[Tensor]:
    assert y.node is not None
    return emit_many(ATTENTION_GRAD, [*operands, *y.node.outputs, g], **attrs)


# The costs are two products, or five, of every query with every key.
ATTENTION = Primitive(
    "attention",
    Kind.LIBRARY,
    infer=_specs,
    gradient=_gradient,
    axes=row_by_row,
    cost=lambda q, k, *_: 2 * q.size * k.shape[1],
    decomposition=_forward,
    strided_axis=2,  # some heads of a dense tensor, as when one product made them all
)
ATTENTION_GRAD = Primitive(
    "attention_grad",
    Kind.LIBRARY,
    infer=lambda *operands, **_: [(x.shape, x.dtype) for x in operands[:3]],
    axes=row_by_row,
    cost=lambda q, k, *_: 5 * q.size * k.shape[1],
    decomposition=_backward,
    strided_axis=2,
    writes_strided=True,
)
