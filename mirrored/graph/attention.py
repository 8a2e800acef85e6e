"""Scaled dot-product attention on (batch, time, heads, size) tensors.

It is a primitive, with a primitive for its gradient, because a fused kernel cannot be recovered from the
pieces. Where a device has no such kernel, the compiler calls `EXPANSIONS` to get the pieces.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import apply, cast, where
from mirrored.graph.normalization import softmax, widen
from mirrored.graph.products import product
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import transpose
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import current_trace

_HIDDEN = -1e30  # finite, so that a row with every key hidden has no NaN


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> Tensor:
    """softmax(scale q k') v, with no mask but the causal one. The three have one dtype."""
    trace = current_trace()
    if trace is None or q.dtype not in dtypes.HALVES:
        return weighted_values(attention_weights(q, k, scale, causal), v)
    batch, time, heads, _ = q.shape
    results = [((batch, time, heads, v.shape[3]), q.dtype), ((batch, heads, time, 1), "float32")]
    return trace.record("attention", [q, k, v], results, scale=scale, causal=causal).output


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
    queries, keys = (np.arange(x.shape[1], dtype=np.int32) for x in (q, k))
    return where(constant(queries[:, None]) >= constant(keys), scores, 2 * _HIDDEN)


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


EXPANSIONS: dict[str, Callable[..., Sequence[Tensor]]] = {"attention": _forward, "attention_grad": _backward}
