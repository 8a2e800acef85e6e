"""Normalization and attention."""

import math
from typing import Any

from mirrored import config
from mirrored.graph import attention, dtypes, normalization
from mirrored.graph.attention_masks import separated
from mirrored.graph.elementwise import promote
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import Axes, mean, reduce
from mirrored.graph.shapes import axes_of, axis_of, replaced, reshape
from mirrored.graph.tensor import Tensor
from mirrored.ops.arithmetic import maximum, rsqrt
from mirrored.ops.core import cast, rounded_like, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.reductions import vector_norm


@operation
def normalize(x: Any, axis: Axes = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    """Divide `x` by its norm of that `order` along `axis`, or by `epsilon` if that is larger."""
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"normalize needs an integer order of 1 or more, but got {order!r}.")
    x, least = to_tensor(x), config.epsilon() if epsilon is None else epsilon
    wide = widen(x)
    if order == 2:  # bounded before the root, so that a vector of zeros has a finite gradient
        return rounded_like(wide * rsqrt(maximum(reduce("sum", wide**2, axis, keepdims=True), least**2)), x)
    return rounded_like(wide / maximum(vector_norm(wide, order, axis, keepdims=True), least), x)


@operation
def batch_normalization(
    x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset, with vectors that lie along `axis`."""
    x = to_tensor(x)
    wide, shape = widen(x), replaced((1,) * x.ndim, axis_of(axis, x.ndim), x.shape[axis])

    def aligned(vector: Any) -> Tensor:
        return reshape(cast(vector, wide.dtype), shape)

    factor = rsqrt(aligned(variance) + epsilon)
    y = (wide - aligned(mean)) * (factor if scale is None else factor * aligned(scale))
    return rounded_like(y if offset is None else y + aligned(offset), x)


def _spanning(weight: Any, default: float, x: Tensor, axis: Axes) -> Tensor:
    """Reshape a weight that has the sizes of `axis` to broadcast against `x`. None gives `default`."""
    if weight is None:
        return cast(default, dtypes.widened(x.dtype))
    axes = axes_of(axis, x.ndim)
    return reshape(widen(to_tensor(weight)), [size if a in axes else 1 for a, size in enumerate(x.shape)])


@operation
def layer_normalization(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    axis: Axes = -1,
    epsilon: float | None = None,
    *,
    rms_scaling: bool = False,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, by the statistics over `axis`."""
    if rms_scaling:
        raise ValueError("layer_normalization does not support `rms_scaling`. Use `rms_normalization`.")
    (x,) = promote(to_tensor(x), at_least="float32")
    scale, offset = _spanning(gamma, 1, x, axis), _spanning(beta, 0, x, axis)
    return normalization.normalize(x, axis, scale, offset, config.epsilon() if epsilon is None else epsilon)[0]


@operation
def rms_normalization(x: Any, scale: Any = None, axis: Axes = -1, epsilon: float | None = None) -> Tensor:
    """x / sqrt(mean(x ** 2) + epsilon) * scale, with the mean over `axis`."""
    (x,) = promote(to_tensor(x), at_least="float32")
    power = mean(widen(x) ** 2, axis, keepdims=True) + (config.epsilon() if epsilon is None else epsilon)
    return rounded_like(widen(x) * rsqrt(power) * _spanning(scale, 1, x, axis), x)


@operation
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value` for each head, on `(batch, time, heads, size)` tensors.

    - `key`, `value`: may have fewer heads than `query`, which then share them in groups.
    - `bias`, `mask`: broadcast to `(batch, heads, queries, keys)`. A query with every key masked gives zeros.
    - `scale`: defaults to `1 / sqrt(size)`.
    - `is_causal`: hide later keys from each query.
    - `flash_attention`: ignored. The fused kernel is used wherever it can be, and in a compiled step memory is linear
      in the length either way.
    - `attn_logits_soft_cap`: bound the scores by `cap * tanh(scores / cap)`.
    """
    return attend(query, key, value, bias, mask, scale, is_causal, soft_cap=attn_logits_soft_cap)


def attend(
    query: Any, key: Any, value: Any, bias: Any, mask: Any, scale: float | None, is_causal: bool, **options: Any
) -> Tensor:
    """`dot_product_attention`, with any of the other options that the primitive has."""
    q, k, v = promote(query, key, value, at_least="float32")
    alike = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    if not alike or (len(q), q.shape[3]) != (len(k), k.shape[3]) or q.shape[2] % k.shape[2]:
        raise ValueError(
            "dot_product_attention needs a query, key and value that agree as (batch, time, heads, size), "
            f"but got shapes {q.shape}, {k.shape} and {v.shape}."
        )
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    masks: tuple[Tensor, ...] = ()
    if mask is not None:
        masks, hides_future = separated(_with_four_axes(cast(mask, "bool")), q.shape[1], k.shape[1])
        is_causal = is_causal or hides_future
    if bias is not None:
        is_float = isinstance(bias, Tensor) and dtypes.is_float(bias.dtype)  # then a block casts only its own part
        bias = _with_four_axes(bias if is_float else cast(bias, dtypes.widened(q.dtype)))
    return attention.attention(q, k, v, scale, is_causal, masks=masks, bias=bias, **options)


def _with_four_axes(x: Tensor) -> Tensor:
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)
