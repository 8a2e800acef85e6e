"""Activation functions, and the names by which layers and files refer to them."""

from collections.abc import Callable, Mapping
from typing import Any

from mirrored import ops, serialization
from mirrored.graph.tensor import Tensor
from mirrored.ops import (
    celu,
    elu,
    glu,
    hard_shrink,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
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
    tanh,
    tanh_shrink,
    threshold,
)
from mirrored.ops.activations import mish

__all__ = [
    "celu", "deserialize", "elu", "exponential", "gelu", "get", "glu", "hard_shrink", "hard_sigmoid", "hard_silu",
    "hard_swish", "hard_tanh", "leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish",
    "relu", "relu6", "selu", "serialize", "sigmoid", "silu", "soft_shrink", "softmax", "softplus", "softsign",
    "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "swish", "tanh", "tanh_shrink", "threshold",
]  # fmt: skip


def linear(x: Any) -> Any:
    """`x`, unchanged."""
    return x


def exponential(x: Any) -> Tensor:
    """exp(x)"""
    return ops.exp(x)


def gelu(x: Any, approximate: bool = False) -> Tensor:
    """`x` times the standard normal CDF of `x`. Unlike `ops.gelu`, it is exact by default."""
    return ops.gelu(x, approximate)


def keras2_hard_sigmoid(x: Any) -> Tensor:
    """`clip(0.2 x + 0.5, 0, 1)`, which is what "hard_sigmoid" means in Keras 2. Keras 3's has a slope of 1/6."""
    return ops.clip(ops.multiply(x, 0.2) + 0.5, 0, 1)


def relu(x: Any, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Tensor:
    """`x` above `threshold`, capped at `max_value`, and `negative_slope * (x - threshold)` below."""
    if negative_slope and not threshold and max_value is None:
        return leaky_relu(x, negative_slope)
    y = ops.where(ops.less_equal(x, threshold), 0, x) if threshold else ops.relu(x)
    if max_value is not None:
        y = ops.where(y >= max_value, max_value, ops.relu(y) if threshold < 0 else y)
    return y - negative_slope * ops.relu(ops.subtract(threshold, x)) if negative_slope else y


_catalog: serialization.Catalog[Callable[..., Any]] = serialization.Catalog("activation")
for _name in {*__all__, "keras2_hard_sigmoid"} - {"deserialize", "get", "serialize"}:
    _catalog.add(_name)(globals()[_name])


def get(identifier: Any) -> Callable[..., Any]:
    """Look up an activation by name or config. A function is returned as it is, and None gives `linear`."""
    if isinstance(identifier, dict) and identifier.get("class_name") != "function":  # a layer, such as `LeakyReLU`
        identifier = serialization.deserialize_keras_object(identifier)
    activation = linear if identifier is None else _catalog.get(identifier)
    if not callable(activation):
        raise ValueError(f"An activation must be a name such as 'relu' or a function, but got {identifier!r}.")
    return activation


def serialize(activation: Any) -> Any:
    """The name of an activation function, or the config of a layer that serves as one, ready for JSON."""
    return serialization.serialize(activation)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """The inverse of `serialize`. `custom_objects` maps names to your own functions and classes."""
    with serialization.custom_object_scope(custom_objects):
        return get(config)
