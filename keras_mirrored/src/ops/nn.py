"""The ops of neural networks."""

from typing import Any

from keras_mirrored.src.ops.decoding import ctc_decode as ctc_decode
from keras_mirrored.src.ops.promotion import adapt_all, adapted, creating, floating, same
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.graph.tensor import Tensor

globals().update(
    adapt_all("relu relu6 moments batch_normalization layer_normalization rms_normalization"),
    **adapt_all("celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax"),
    **adapt_all("selu silu soft_shrink softplus softsign sparse_plus sparse_sigmoid sparsemax squareplus"),
    **adapt_all("sigmoid softmax tanh tanh_shrink threshold", 1, floating),
    **adapt_all("adaptive_average_pool adaptive_max_pool average_pool max_pool"),
    **adapt_all("depth_to_space fold space_to_depth unfold"),
    **adapt_all("conv conv_transpose depthwise_conv separable_conv", 2),
    **adapt_all("binary_crossentropy categorical_crossentropy sparse_categorical_crossentropy ctc_loss", 2),
)

one_hot = creating(ops.one_hot)
multi_hot = creating(ops.multi_hot)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As on JAX, a query that may see no key gets the mean of the values, where our own op gives zeros."""
    result = adapted(ops.dot_product_attention, 3, same)(query, key, value, bias, mask, scale, is_causal, **options)
    if mask is None:
        return result
    visible = ops.cast(mask, "bool")
    if is_causal:
        visible &= ops.tri(result.shape[1], ops.shape(key)[1], dtype="bool")
    sees_any = ops.any(ops.reshape(visible, (1,) * (4 - visible.ndim) + visible.shape), -1, keepdims=True)
    means = ops.mean(ops.cast(value, result.dtype), 1, keepdims=True)
    return ops.where(ops.swapaxes(sees_any, 1, 2), result, ops.repeat(means, result.shape[2] // means.shape[2], 2))


def psnr(x1: Any, x2: Any, max_val: Any) -> Tensor:
    a, b = convert_to_tensor(x1), convert_to_tensor(x2)
    if a.shape != b.shape:
        raise ValueError(f"psnr needs two signals of one shape, but got {a.shape} and {b.shape}.")
    return 20 * ops.log10(ops.cast(max_val, floating(b.dtype))) - 10 * ops.log10(ops.mean((a - b) ** 2))
