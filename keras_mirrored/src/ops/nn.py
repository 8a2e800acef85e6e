"""The ops of neural networks."""

from typing import Any

from keras_mirrored.src.ops.decoding import ctc_decode as ctc_decode
from keras_mirrored.src.ops.promotion import adapt_all, creating, floating, joint_dtype
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.graph import dtypes
from mirrored.graph.apart import keeps_apart, normalize_apart
from mirrored.graph.custom import LABEL
from mirrored.graph.elementwise import CAST
from mirrored.graph.shapes import RESHAPE, axis_of, replaced
from mirrored.graph.tensor import Tensor
from mirrored.ops.normalization import attend

globals().update(
    adapt_all("relu relu6 moments layer_normalization rms_normalization"),
    **adapt_all("celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax"),
    **adapt_all("selu silu soft_shrink softplus softsign sparse_plus sparse_sigmoid sparsemax squareplus"),
    **adapt_all("sigmoid softmax tanh tanh_shrink threshold", 1, floating),
    **adapt_all("adaptive_average_pool adaptive_max_pool average_pool max_pool"),
    **adapt_all("depth_to_space fold space_to_depth unfold"),
    **adapt_all("conv conv_transpose depthwise_conv separable_conv", 2),
    **adapt_all("binary_crossentropy categorical_crossentropy ctc_loss", 2),
)

one_hot = creating(ops.one_hot)
multi_hot = creating(ops.multi_hot)


def batch_normalization(
    x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
) -> Tensor:
    """Under `sync_batch_norm=False`, each replica replaces the `moments` of the batch by those of its own rows."""
    x = convert_to_tensor(x)
    axis = axis_of(axis, x.ndim)
    axes = tuple(a for a in range(x.ndim) if a != axis)
    if not (keeps_apart() and axis > 0 and _is_moment(mean, 0, x, axes) and _is_moment(variance, 1, x, axes)):
        return ops.batch_normalization(x, mean, variance, axis, offset, scale, epsilon)
    shape = replaced((1,) * x.ndim, axis, x.shape[axis])
    scale = ops.ones(shape) if scale is None else ops.reshape(scale, shape)
    offset = ops.zeros(shape) if offset is None else ops.reshape(offset, shape)
    return normalize_apart(x, axes, scale, offset, epsilon, None)


def _is_moment(y: Any, result: int, x: Tensor, axes: tuple[int, ...]) -> bool:
    """Whether `y` is the mean (result 0) or the variance (1) that `moments(x, axes)` gave."""
    y = convert_to_tensor(y)
    while y.node and y.node.op is RESHAPE:
        y = y.node.inputs[0]
    node = y.node
    if not node or node.op is not LABEL or (node.attrs["name"], node.attrs["axes"]) != ("moments", axes):
        return False
    return node.outputs[result] is y and node.inputs[-1] is x


def sparse_categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    labels = _as_given(convert_to_tensor(target))
    return ops.sparse_categorical_crossentropy(labels, convert_to_tensor(output), from_logits, axis)


def _as_given(labels: Tensor) -> Tensor:
    """Undo the cast to floats that Keras's losses apply to integer labels, which saves a step two kernels."""
    x = labels
    while x.node and x.node.op in (CAST, RESHAPE) and dtypes.is_float(x.dtype):
        x = x.node.inputs[0]
    return labels if dtypes.is_float(x.dtype) else ops.reshape(x, labels.shape)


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
    """As on JAX, a query that may see no key gets the mean of the values, where our own op gives zeros."""
    q, k, v = map(convert_to_tensor, (query, key, value))
    options = {"soft_cap": attn_logits_soft_cap, "blind_looks_everywhere": True}
    return ops.cast(attend(q, k, v, bias, mask, scale, is_causal, **options), joint_dtype(q, k, v))


def psnr(x1: Any, x2: Any, max_val: Any) -> Tensor:
    a, b = convert_to_tensor(x1), convert_to_tensor(x2)
    if a.shape != b.shape:
        raise ValueError(f"psnr needs two signals of one shape, but got {a.shape} and {b.shape}.")
    return 20 * ops.log10(ops.cast(max_val, floating(b.dtype))) - 10 * ops.log10(ops.mean((a - b) ** 2))
