"""Attention that is written as a product, a softmax and a product, with any masks, bias, soft cap and dropout."""

import math
from dataclasses import dataclass
from typing import Any

from mirrored.compiler.recognition.patterns import Forward, Replacements, number, other_operand
from mirrored.graph import dtypes
from mirrored.graph.attention import ATTENTION, attention
from mirrored.graph.attention_masks import separated
from mirrored.graph.elementwise import ADD, CAST, MULTIPLY, UNIFORM, WHERE, broadcast
from mirrored.graph.matmul import MATMUL
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.shapes import RESHAPE, TRANSPOSE, reshape, transpose
from mirrored.graph.tensor import Node, Shape, Tensor
from mirrored.graph.trace import emit, scoped

_HIDING = -1e4  # a score this low has no weight


def fuse_attention(forward: Forward) -> Replacements:
    """Find each such pattern, and trace the attention primitive in its place."""
    found: Replacements = {}
    for softmax in forward.labels("softmax"):
        logits, shape = softmax.inputs[1], softmax.output.shape
        if logits.ndim < 3 or softmax.attrs["axes"] != (logits.ndim - 1,) or min(shape[-2:]) < 2:
            continue
        scores = _scores_of(forward, logits)
        weights = scores and _weights_of(forward, softmax.output, scores.mask)
        if scores and weights and _belong_together(scores, weights, shape) and _has_batch_first(forward, scores, shape):
            with scoped(softmax.output.scope):
                found |= _fused(forward, scores, weights, shape)
    return found


@dataclass
class _Scores:
    """where(mask, soft cap(scale product) + bias, very low), with the product's rows rearranged by `views`."""

    product: Node
    scale: float
    views: list[Node]
    soft_cap: float | None
    bias: tuple[Tensor, float] | None  # and a factor for it
    mask: Node | None
    dtypes: set[str]  # all that it passes through


@dataclass
class _Weights:
    """What happens to the softmax's result on its way into `product`."""

    product: Node
    is_masked_again: bool
    dropout: dict[str, Any]  # as options for `attention`
    dtypes: set[str]


class _Trail:
    """A walk back through the graph. The tensor that it started from is `factor` times the present one, `x`."""

    def __init__(self, forward: Forward, x: Tensor) -> None:
        self.forward, self.x, self.factor, self.dtypes = forward, x, 1.0, {x.dtype}
        self.go_to(x)

    def go_to(self, x: Tensor) -> None:
        """Move to `x`, and on past any casts and constant factors."""
        while True:
            self.x = x
            self.dtypes.add(x.dtype)
            if scaling := self.forward.scaling(x):
                x, self.factor = scaling[0], self.factor * scaling[1]
            elif (node := self.forward.maker(x, CAST, RESHAPE)) and node.inputs[0].shape == x.shape:
                x = node.inputs[0]
            else:
                return


def _scores_of(forward: Forward, logits: Tensor) -> _Scores | None:
    """Match what comes before the softmax, back to the matmul of queries and keys."""
    trail, bias, soft_cap = _Trail(forward, logits), None, None
    if mask := forward.maker(trail.x, WHERE):
        shown, filler = mask.inputs[1:] if mask.inputs[1].data is None else mask.inputs[:0:-1]
        if (number(filler) or 0) * trail.factor > _HIDING or shown.shape != logits.shape:
            return None
        trail.go_to(shown)
    if total := forward.maker(trail.x, ADD):
        # A bias may have the shape of the scores too, so they are told apart by the product behind them.
        terms = [x for x in total.inputs if x.shape == logits.shape and _follows_product(forward, x)]
        if len(terms) != 1:
            return None
        bias = other_operand(total, terms[0]), trail.factor
        trail.go_to(terms[0])
    if squeezed := forward.maker(trail.x, PRIMITIVES["tanh"]):
        soft_cap = trail.factor
        trail.go_to(squeezed.inputs[0])
    views = _past_views(trail)
    product = forward.maker(trail.x, MATMUL)
    return _Scores(product, trail.factor, views, soft_cap, bias, mask, trail.dtypes) if product else None


def _past_views(trail: _Trail) -> list[Node]:
    views: list[Node] = []
    while view := trail.forward.maker(trail.x, RESHAPE, TRANSPOSE):
        views.insert(0, view)
        trail.go_to(view.inputs[0])
    return views


def _follows_product(forward: Forward, x: Tensor) -> bool:
    _past_views(trail := _Trail(forward, x))
    return forward.maker(trail.x, MATMUL, PRIMITIVES["tanh"]) is not None


def _weights_of(forward: Forward, x: Tensor, mask: Node | None) -> _Weights | None:
    """Match what comes after the softmax, up to the matmul with the values."""
    shape, gain, passed, is_masked_again = x.shape, 1.0, {x.dtype}, False
    dropout: dict[str, Any] = {}
    while node := forward.only_use(x, CAST, RESHAPE, MULTIPLY, WHERE):
        if node.op is MULTIPLY:
            if (scaling := forward.scaling(node.output)) is None:
                return None
            gain *= scaling[1]
        elif node.op is WHERE:
            if node.inputs[1] is not x or number(node.inputs[2]) != 0 or not x.shape == node.output.shape == shape:
                return None
            if mask and node.inputs[0] is mask.inputs[0] and mask.inputs[1].data is None:
                is_masked_again = True
            elif dropout or not (dropout := _dropout_of(forward, node.inputs[0], shape)):
                return None
        x = node.output
        passed.add(x.dtype)
    product = forward.only_use(x, MATMUL)
    if not product or product.inputs[1] is x or product.attrs["flip"][0] or x.shape[-1] != shape[-1]:
        return None
    is_unbiased = math.isclose(gain * (1 - dropout.get("dropout", 0)), 1, rel_tol=1e-6)
    return _Weights(product, is_masked_again, dropout, passed) if is_unbiased else None


def _dropout_of(forward: Forward, kept: Tensor, shape: Shape) -> dict[str, Any]:
    """The options for `attention`, if `kept` is the mask of `random.dropout` with a draw for each weight."""
    test = forward.maker(kept, PRIMITIVES["greater_equal"])
    draws, rate = test and forward.maker(test.inputs[0], UNIFORM), test and number(test.inputs[1])
    return {"dropout": rate, "random_key": draws.inputs[0]} if draws and rate and kept.shape == shape else {}


def _belong_together(scores: _Scores, weights: _Weights, shape: Shape) -> bool:
    """Whether each matrix of keys and of values serves whole heads of one sample, and nothing is rounded on purpose."""
    product, dtype = scores.product, scores.product.inputs[0].dtype
    stack, keys = math.prod(product.output.shape[:-2]), shape[-1]
    if not stack or stack % shape[0] or math.prod(shape[:-2]) % stack:
        return False
    return (
        stack == math.prod(weights.product.output.shape[:-2])
        and product.output.shape[-1] == keys
        and all(_keeps_matrices(view, stack, keys) for view in scores.views)
        and {x.dtype for x in (*weights.product.inputs, weights.product.output)} == {dtype}
        and scores.dtypes | weights.dtypes <= {dtype, dtypes.widened(dtype)}
    )


def _has_batch_first(forward: Forward, scores: _Scores, shape: Shape) -> bool:
    """Whether axis 0 is the batch. Replicas can split the primitive along that axis only."""
    views = _past_views(_Trail(forward, scores.product.inputs[0]))
    is_one_sample = shape[0] == 1  # whose axis einsum drops
    return is_one_sample or all(view.attrs["order"][0] == 0 for view in views if view.op is TRANSPOSE)


def _keeps_matrices(view: Node, stack: int, keys: int) -> bool:
    """Whether it leaves each row whole, and in its own matrix of the stack."""
    shape = view.output.shape
    if view.op is RESHAPE:
        return shape[-1] == keys
    moved = [axis for axis, source in enumerate(view.attrs["order"]) if axis != source]
    return moved[-1] < len(shape) - 1 and math.prod(shape[: moved[0]]) % stack == 0


def _fused(forward: Forward, scores: _Scores, weights: _Weights, shape: Shape) -> Replacements:
    """Trace the attention primitive for a match. There is no replacement if it would be decomposed anyway."""
    (q, q_factor), (k, k_factor) = (_unscaled(forward, x) for x in scores.product.inputs)
    scale, (flips_q, flips_k) = scores.scale * q_factor * k_factor, scores.product.attrs["flip"]
    if scale <= 0 or (scores.soft_cap or 1) <= 0:
        return {}
    q, k = _flipped(q, flips_q), _flipped(k, not flips_k)
    v = _flipped(weights.product.inputs[1], weights.product.attrs["flip"][1])
    for view in scores.views:
        is_reshape = view.op is RESHAPE
        q = reshape(q, (*view.output.shape[:-1], q.shape[-1])) if is_reshape else transpose(q, view.attrs["order"])
    batch, queries, keys = shape[0], *shape[-2:]
    q, k, v = (_swap(reshape(x, (batch, -1, rows, x.shape[-1]))) for x, rows in ((q, queries), (k, keys), (v, keys)))
    y = attention(q, k, v, scale, **_options(scores, weights, shape))
    result = weights.product.output
    return {result: reshape(_swap(y), result.shape)} if y.node and y.node.op is ATTENTION else {}


def _options(scores: _Scores, weights: _Weights, shape: Shape) -> dict[str, Any]:
    options = weights.dropout | {"soft_cap": scores.soft_cap}
    if scores.bias:
        bias, factor = scores.bias
        options["bias"] = _by_heads(bias if factor == 1 else bias * factor, shape)
    if scores.mask:
        condition, shown, _ = scores.mask.inputs
        visible = _by_heads(condition if shown.data is None else ~condition, shape)
        options["masks"], options["causal"] = separated(visible, *shape[-2:])
        options["blind_looks_everywhere"] = not weights.is_masked_again
    return options


def _unscaled(forward: Forward, x: Tensor) -> tuple[Tensor, float]:
    """`x` without the constant factors behind its views, and their product. A kernel can then read it in place."""
    if scaling := forward.scaling(x):
        y, factor = _unscaled(forward, scaling[0])
        return y, factor * scaling[1]
    if view := forward.maker(x, RESHAPE, TRANSPOSE):
        y, factor = _unscaled(forward, view.inputs[0])
        return x if y is view.inputs[0] else emit(view.op, [y], **view.attrs), factor
    return x, 1.0


def _by_heads(x: Tensor, shape: Shape) -> Tensor:
    """Reshape a mask or a bias to (batch, heads, queries, keys), merging all the axes in between into the heads."""
    batch, *heads, queries, keys = (1,) * (len(shape) - x.ndim) + x.shape
    if math.prod(heads) > 1:
        x = broadcast(x, (batch, *shape[1:-2], queries, keys))
    return reshape(x, (batch, -1, queries, keys))


def _flipped(x: Tensor, flips: bool) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), -1, -2]) if flips else x


def _swap(x: Tensor) -> Tensor:
    return transpose(x, (0, 2, 1, 3))
