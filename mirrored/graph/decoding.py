"""Attention of one query a row, as when a token is generated from a key-value cache.

That takes as long as reading the keys and values, so its kernel reads each once, and skips those that are masked.
"""

from functools import reduce
from operator import and_

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.attention_weights import Weighting, by_groups
from mirrored.graph.primitive import Kind, Primitive, like_first, row_by_row
from mirrored.graph.shapes import transpose
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.graph.trace import compiling, emit, is_general

VECTOR_BYTES = 16  # a thread reads so much of a key, and a warp at least one key
_FEWEST_KEYS = 32


def is_decoding(q: Tensor, k: Tensor, v: Tensor, weighting: Weighting) -> bool:
    """Whether `decoding_attention` can and should compute this."""
    has_options = weighting.causal or weighting.bias is not None or weighting.soft_cap is not None or weighting.dropout
    may_look_everywhere = weighting.masks and weighting.blind_looks_everywhere
    if has_options or weighting.window or may_look_everywhere or not compiling() or is_general():
        return False
    vectors, rest = divmod(q.shape[3] * dtypes.ITEMSIZE[q.dtype], VECTOR_BYTES)
    heads_fit = q.dtype != "float64" and q.shape[3] == v.shape[3] and 0 < vectors <= 32 and not rest
    return heads_fit and q.shape[1] == 1 and k.shape[1] >= _FEWEST_KEYS


def decoding_attention(q: Tensor, k: Tensor, v: Tensor, weighting: Weighting) -> Tensor:
    """Attention for one query a row. Call it only if `is_decoding` holds."""
    mask = reduce(and_, weighting.masks) if weighting.masks else constant(np.ones((1, 1, 1, 1), bool))
    return emit(DECODING_ATTENTION, [q, k, v, mask], scale=weighting.scale)


def _from_pieces(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> list[Tensor]:
    weighting, order = Weighting(scale, masks=(mask,)), (0, 2, 1, 3)
    scores = weighting.scores(weighting.products(transpose(q, order), transpose(k, order)))
    weights = weighting.weights(weighting.probabilities(scores), v.dtype)
    return [transpose(by_groups(weights, transpose(v, order)), order)]


def _evaluate(q: Array, k: Array, v: Array, mask: Array, scale: float) -> Array:
    batch, keys, shared, size = k.shape
    groups = batch, shared, q.shape[2] // shared
    scores = (q.reshape(*groups, size) @ k.transpose(0, 2, 3, 1)).reshape(batch, q.shape[2], 1, keys) * scale
    powers = np.where(mask, np.exp(scores - np.where(mask, scores, -np.inf).max(-1, keepdims=True)), 0)
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1)  # the total is less only if every key is masked
    return (weights.reshape(*groups, keys) @ v.transpose(0, 2, 1, 3)).reshape(q.shape)


DECODING_ATTENTION = Primitive(
    "decoding_attention",
    Kind.KERNEL,
    infer=like_first,
    evaluate=_evaluate,
    axes=row_by_row,
    cost=lambda q, k, *_: 2 * q.size * k.shape[1],
    decomposition=_from_pieces,
    takes_huge_tensors=True,
    strided_axis=2,
)
