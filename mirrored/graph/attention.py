"""Scaled dot-product attention on (batch, time, heads, size) tensors, in memory that is linear in their length.

It is a primitive, with a primitive for its gradient, because neither a fused kernel nor that saving can be recovered
from the pieces. Its decomposition serves wherever a device has no such kernel, and for higher derivatives. On short
sequences that keeps the weights. On long ones it goes over blocks of queries, and the backward pass computes each
block's weights again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mirrored.graph import dtypes
from mirrored.graph.attention_weights import Weighting, by_groups, summed_over_queries
from mirrored.graph.autodiff import Gradients, gradients_of
from mirrored.graph.control.scan import Tensors, scan
from mirrored.graph.decoding import decoding_attention, is_decoding
from mirrored.graph.elementwise import apply, cast, full
from mirrored.graph.normalization import widen
from mirrored.graph.primitive import Kind, Labels, Primitive, Spec
from mirrored.graph.reductions import reduce, sum_to
from mirrored.graph.shapes import concatenate, pad, replaced, reshape, slice_axis, transpose
from mirrored.graph.tables import iota
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import compiling, emit, emit_many, is_general

_LONGEST_WHOLE = 512  # up to this length squared, a head's weights are kept and not computed twice
_BLOCK_QUERIES = 256  # enough that adding up the keys' gradients is a small part of a block's work
_ROW_ALIGNMENT = 8  # tensor cores want a product's sizes to be multiples of this
RESERVE_PADDING = 128  # a kernel's longest tile
_RESERVED_LENGTHS = range(33, 1025)  # for which a bit for each weight takes no more memory than the queries do

# From a block's weighting and its rows of some tensors, to its rows of the results and its terms of some sums.
_Block = Callable[..., tuple[Tensors, Tensors]]


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, **options: Any) -> Tensor:
    """softmax(scale q k') v. The three have one dtype, and the options are those of `Weighting`."""
    weighting = _checked(Weighting(scale, causal, **options), q, k)
    if is_decoding(q, k, v, weighting):
        return decoding_attention(q, k, v, weighting)
    may_have_kernel = _is_compiled() and q.dtype != "float64"
    if may_have_kernel or _needs_blocks(q, k):
        return emit(ATTENTION, [q, k, v, *weighting.tensors], **weighting.attrs)
    return attention_and_weights(q, k, v, scale, causal, **options)[0]


def attention_and_weights(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """Unfused attention, and its weights before dropout, which are (batch, heads, queries, keys)."""
    weighting = _checked(Weighting(scale, causal, **options), q, k)
    scores = weighting.scores(weighting.products(_swap(q), _swap(k)))
    weights = weighting.weights(weighting.probabilities(scores), v.dtype)
    return _swap(by_groups(weighting.dropped(weights), _swap(v))), weights


def _checked(weighting: Weighting, q: Tensor, k: Tensor) -> Weighting:
    return weighting.fitted((len(q), q.shape[2], q.shape[1], k.shape[1]))


def _swap(x: Tensor) -> Tensor:
    return transpose(x, (0, 2, 1, 3))


def _forward(q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor, **attrs: Any) -> Sequence[Tensor]:
    """The decomposition: the result, each softmax's log-denominator, and perhaps a buffer for dropout's bits.

    A bias may be so large that the logarithm would lose its digits, so with a bias it is returned as two terms.
    """
    keys, values, in_blocks = _swap(k), _swap(v), _needs_blocks(q, k)

    def block(weighting: Weighting, queries: Tensor) -> tuple[Tensors, Tensors]:
        scores = weighting.scores(weighting.products(queries, keys))
        top = reduce("max", scores, -1, keepdims=True)
        rest = apply("log", reduce("sum", apply("exp", scores - top), -1, keepdims=True))
        log_total = top + rest if weighting.bias is None else concatenate([top, rest], 3)
        weights = weighting.weights(weighting.probabilities(scores, log_total if in_blocks else None), v.dtype)
        return [by_groups(weighting.dropped(weights), values), log_total], []

    (y, log_total), _ = _over_blocks(block, Weighting.of(tensors, **attrs), [_swap(q)], [], in_blocks)
    return _swap(y), log_total, *(full(shape, 0, dtype) for shape, dtype in _reserve_specs(q, k, **attrs))


def _backward(*inputs: Tensor, of_bias: bool = False, **attrs: Any) -> Sequence[Tensor]:
    """The gradients of q, k and v, and if asked that of the bias."""
    q, k, v, y, log_total, dy, *tensors = inputs[: len(inputs) - len(_reserve_specs(inputs[0], inputs[1], **attrs))]
    keys, values, whole, in_blocks = _swap(k), _swap(v), Weighting.of(tensors, **attrs), _needs_blocks(q, k)
    how = k.shape[2], dtypes.widened(q.dtype) if in_blocks else q.dtype  # blocks' terms are added up unrounded
    bias = tensors[:of_bias]
    shared_bias = [x for x in bias if x.shape[2] == 1]

    def block(weighting: Weighting, *rows: Tensor) -> tuple[Tensors, Tensors]:
        queries, log_total, dy, expected = rows
        products = weighting.products(queries, keys)
        probabilities = weighting.probabilities(weighting.scores(products), log_total if in_blocks else None)
        d_scores = probabilities * (weighting.dropped(by_groups(dy, values, True, products.dtype)) - expected)
        slope = 1 if weighting.soft_cap is None else 1 - (products / weighting.soft_cap) ** 2
        d_products = cast(d_scores * (slope * weighting.scale), q.dtype)
        weights = weighting.dropped(weighting.weights(probabilities, v.dtype))
        dq = by_groups(d_products, keys)
        sums = [summed_over_queries(d_products, queries, *how), summed_over_queries(weights, dy, *how)]
        d_bias = [sum_to(d_scores, x.shape) for x in weighting.tensors[:of_bias]]
        return ([dq], sums + d_bias) if shared_bias else ([dq, *d_bias], sums)

    expected = _swap(reduce("sum", widen(dy) * widen(y), -1, keepdims=True))
    rows = [_swap(q), log_total, _swap(dy), expected]
    (dq, *d_rows), (dk, dv, *d_shared) = _over_blocks(block, whole, rows, [keys, values, *shared_bias], in_blocks)
    return *(cast(_swap(gradient), q.dtype) for gradient in (dq, dk, dv)), *d_rows, *d_shared


def _is_compiled() -> bool:
    """Whether loops and fused kernels may be used: in a compiled step, but not in an export for any length."""
    return compiling() and not is_general()


def _needs_blocks(q: Tensor, k: Tensor) -> bool:
    queries = q.shape[1]
    return queries > _BLOCK_QUERIES and queries * k.shape[1] > _LONGEST_WHOLE**2 and _is_compiled()


def _over_blocks(
    block: _Block, weighting: Weighting, rows: Tensors, sums_like: Tensors, in_blocks: bool
) -> tuple[Tensors, Tensors]:
    """Apply `block` to all queries, perhaps in a scan. They are axis 2 of `rows` and of its first results."""
    if not in_blocks:
        return block(weighting, *rows)
    queries = rows[0].shape[2]
    count = -(-queries // _BLOCK_QUERIES)
    size = -(-queries // (count * _ROW_ALIGNMENT)) * _ROW_ALIGNMENT
    varying = [x for x in weighting.tensors if x.ndim and x.shape[2] > 1]

    def step(sums: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        own = dict(zip(varying, slices[1 + len(rows) :], strict=True))
        part = weighting.for_block([own.get(x, x) for x in weighting.tensors], slices[0], queries)
        results, terms = block(part, *slices[1 : 1 + len(rows)])
        return [total + term for total, term in zip(sums, terms, strict=True)], results

    positions = iota((count, size, 1), "int32")
    zeros = [full(x.shape, 0, dtypes.widened(rows[0].dtype)) for x in sums_like]
    sums, stacks = scan(step, zeros, [positions, *(_cut(x, count, size) for x in (*rows, *varying))], count)
    return [_joined(stack, queries) for stack in stacks], sums


def _cut(x: Tensor, count: int, size: int) -> Tensor:
    """A stack of blocks along axis 2. Zeros fill the last, and add nothing to any gradient."""
    padded = pad(x, replaced(x.shape, 2, count * size), list(map(range, x.shape)))
    return transpose(reshape(padded, (*x.shape[:2], count, size, x.shape[3])), (2, 0, 1, 3, 4))


def _joined(stack: Tensor, queries: int) -> Tensor:
    count, batch, heads, size, width = stack.shape
    padded = reshape(transpose(stack, (1, 2, 0, 3, 4)), (batch, heads, count * size, width))
    return slice_axis(padded, 2, range(queries))


def _reserve_specs(q: Tensor, k: Tensor, dropout: float = 0.0, **_: Any) -> list[Spec]:
    """The buffer in which a kernel saves dropout's bits for the gradient, if any. The decomposition redraws them."""
    lengths = q.shape[1], k.shape[1]
    if not dropout or any(length not in _RESERVED_LENGTHS for length in lengths):
        return []
    queries, keys = (-(-length // RESERVE_PADDING) * RESERVE_PADDING for length in lengths)
    return [((len(q), q.shape[2], queries, keys // 32), "int32")]


def _specs(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, has_bias: bool = False, **attrs: Any) -> list[Spec]:
    batch, time, heads, _size = q.shape
    log_total = (batch, heads, time, 1 + has_bias), dtypes.widened(q.dtype)
    return [((batch, time, heads, v.shape[3]), q.dtype), log_total, *_reserve_specs(q, k, **attrs)]


def _gradient_specs(*operands: Tensor, of_bias: bool = False, **_: Any) -> list[Spec]:
    bias = [(x.shape, dtypes.widened(operands[0].dtype)) for x in operands[6 : 6 + of_bias]]
    return [(x.shape, x.dtype) for x in operands[:3]] + bias


def _vjp(node: Node, given: Gradients, wanted: Sequence[bool]) -> Gradients:
    (y, log_total, *reserve), (q, k, v, *tensors) = node.outputs, node.inputs
    if given[0] is None or given[1] is not None:  # in a higher derivative
        return gradients_of(partial(_forward, **node.attrs), node.inputs, given, wanted)
    attrs = node.attrs | ({"of_bias": True} if node.attrs.get("has_bias") and wanted[3] else {})
    gradients = emit_many(ATTENTION_GRAD, [q, k, v, y, log_total, given[0], *tensors, *reserve], **attrs)
    return [*gradients, *[None] * (len(wanted) - len(gradients))]


def _axes(*tensors: Tensor, **_: Any) -> list[Labels]:
    """The partition rule: only the batch splits. The gradient of a bias that the rows share is then a partial sum."""
    return ["b---"[: x.ndim] for x in tensors]


# The costs are two products, or five, of every query with every key.
ATTENTION = Primitive(
    "attention",
    Kind.LIBRARY,
    infer=_specs,
    vjp=_vjp,
    axes=_axes,
    cost=lambda q, k, *_: 2 * q.size * k.shape[1],
    decomposition=_forward,
    strided_axis=2,  # some heads of a dense tensor, as when one product made them all
)
ATTENTION_GRAD = Primitive(
    "attention_grad",
    Kind.LIBRARY,
    infer=_gradient_specs,
    axes=_axes,
    cost=lambda q, k, *_: 5 * q.size * k.shape[1],
    decomposition=_backward,
    strided_axis=2,
    writes_strided=True,
)
