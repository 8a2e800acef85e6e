"""The ops of neural networks. Each is also in `mirrored.ops`."""

from typing import TYPE_CHECKING

from mirrored.omitted import explain_omitted
from mirrored.ops.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_shrink,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_shrink,
    softmax,
    softplus,
    softsign,
    sparse_plus,
    sparse_sigmoid,
    sparsemax,
    squareplus,
    swish,
    tanh_shrink,
    threshold,
)
from mirrored.ops.blocks import adaptive_average_pool, adaptive_max_pool, depth_to_space, fold, space_to_depth, unfold
from mirrored.ops.creation import multi_hot, one_hot
from mirrored.ops.crossentropy import (
    binary_crossentropy,
    categorical_crossentropy,
    sparse_categorical_crossentropy,
)
from mirrored.ops.ctc import ctc_loss
from mirrored.ops.normalization import (
    batch_normalization,
    dot_product_attention,
    layer_normalization,
    normalize,
    rms_normalization,
)
from mirrored.ops.reductions import moments
from mirrored.ops.windows import average_pool, conv, conv_transpose, depthwise_conv, max_pool, separable_conv

__all__ = [
    "adaptive_average_pool", "adaptive_max_pool", "average_pool", "batch_normalization", "binary_crossentropy",
    "categorical_crossentropy", "celu", "conv", "conv_transpose", "ctc_loss", "depth_to_space", "depthwise_conv",
    "dot_product_attention", "elu", "fold", "gelu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu", "hard_swish",
    "hard_tanh", "layer_normalization", "leaky_relu", "log_sigmoid", "log_softmax", "max_pool", "moments",
    "multi_hot", "normalize", "one_hot", "relu", "relu6", "rms_normalization", "selu", "separable_conv", "sigmoid",
    "silu", "soft_shrink", "softmax", "softplus", "softsign", "space_to_depth", "sparse_categorical_crossentropy",
    "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "swish", "tanh_shrink", "threshold", "unfold",
]  # fmt: skip

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(__name__, {"[a-z].*": "If Keras has it, compose it from `mirrored.ops`."})
