"""The config of one layer or initializer: options that were renamed or dropped, and meanings that changed."""

import warnings
from typing import Any

from mirrored.mixed_precision import policy_name
from mirrored.saving.contents import Config
from mirrored.saving.keras2 import variants
from mirrored.saving.keras2.origin import Origin
from mirrored.serialization import find_custom

_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint", "groups")
_RECURRENT = ("LSTM", "GRU", "SimpleRNN", "LSTMCell", "GRUCell", "SimpleRNNCell")
_INITIALIZERS = (
    "Constant GlorotNormal GlorotUniform HeNormal HeUniform Identity LecunNormal LecunUniform Ones Orthogonal "
    "RandomNormal RandomUniform TruncatedNormal VarianceScaling Zeros"
)
# Options that never changed a result.
_LEFTOVERS = {
    **dict.fromkeys(("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"), _KERNEL),
    **dict.fromkeys(_RECURRENT, ("implementation", "input_length", "input_dim", "enable_caching_device")),
    "BatchNormalization": ("fused",),
    "Discretization": ("trainable",),
    "Embedding": ("input_length",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
}
# Options that are gone, each with the value that switched it off. With any other, the constructor refuses it.
_SWITCHED_OFF = {"time_major": False, "groups": 1}
_CUDNN = {"activation": "tanh", "recurrent_activation": "sigmoid"}
# Classes that are gone: the class that does the same, and the options with which it does.
_REPLACED: dict[str, tuple[str, Config]] = {
    "CuDNNLSTM": ("LSTM", _CUDNN),
    "CuDNNGRU": ("GRU", _CUDNN | {"reset_after": True}),
    "BatchNormalizationV1": ("BatchNormalization", {}),
    "BatchNormalizationV2": ("BatchNormalization", {}),
    "SyncBatchNormalization": ("BatchNormalization", {}),
    "ThresholdedReLU": ("ReLU", {}),
    "Layer": ("Activation", {"activation": "linear"}),
}
_RENAMED_OPTIONS = {"LeakyReLU": {"alpha": "negative_slope"}, "ReLU": {"theta": "threshold"}}
_ACTIVATIONS = {"hard_sigmoid": "keras2_hard_sigmoid", "softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}
_TAKE_INTEGER_DTYPES = ("IntegerLookup", "CategoryEncoding", "Discretization", "StringLookup", "Hashing")


def upgraded(entry: Config, origin: Origin) -> Config:
    kind, config = entry["class_name"], entry["config"]
    shape = config.pop("batch_input_shape", None)
    if kind == "InputLayer":
        return entry | {"config": config | ({} if shape is None else {"batch_shape": shape})}
    config = with_policy(config)
    if origin.is_keras_2:
        config = _with_old_activations(_without_input_dtype(kind, config))
    if origin.is_standalone:
        kind, config = _summing_activity(kind, config)
    if not find_custom(kind):
        kind, config = _respelled(kind, config)
        if origin.is_keras_2:
            kind, config = _with_old_meaning(kind, config, origin)
    renamed = {} if kind == entry["class_name"] else {"class_name": kind, "registered_name": None}
    return entry | renamed | {"config": config}


def with_policy(config: Config) -> Config:
    """Turn a 16-bit dtype into its mixed policy, which computes the same from float32 weights and trains better."""
    if "trainable" in config and (name := policy_name(config.get("dtype"))) in ("float16", "bfloat16"):
        return config | {"dtype": f"mixed_{name}"}
    return config


def _without_input_dtype(kind: str, config: Config) -> Config:
    """A layer's `dtype` used to be that of its input, such as an Embedding's int32, or was left to be inferred."""
    name = policy_name(config.get("dtype")) if "trainable" in config else None
    is_policy = name is None or name.removeprefix("mixed_") in ("float16", "bfloat16", "float32", "float64")
    return config if is_policy or kind in _TAKE_INTEGER_DTYPES else config | {"dtype": "float32"}


def _with_old_activations(config: Config) -> Config:
    def activation(value: Any) -> Any:
        name = value["config"] if isinstance(value, dict) and value.get("class_name") == "function" else value
        return _ACTIVATIONS.get(name, value) if isinstance(name, str) and not find_custom(name) else value

    return {key: activation(value) if key.endswith("activation") else value for key, value in config.items()}


def _summing_activity(kind: str, config: Config) -> tuple[str, Config]:
    """The standalone package did not divide an activity penalty by the batch size."""
    if kind == "ActivityRegularization":
        penalty = {"class_name": "L1L2", "config": {key: config.pop(key, 0.0) for key in ("l1", "l2")}}
        kind, config = "Activation", config | {"activation": "linear", "activity_regularizer": penalty}
    if regularizer := config.get("activity_regularizer"):
        summed = {"class_name": variants.name("BatchSum"), "config": {"regularizer": regularizer}}
        config = config | {"activity_regularizer": summed}
    return kind, config


def _respelled(kind: str, config: Config) -> tuple[str, Config]:
    kind, options = _REPLACED.get(kind, (kind, {}))
    dropped = {*_LEFTOVERS.get(kind, ()), *(key for key, off in _SWITCHED_OFF.items() if config.get(key) == off)}
    if kind in _INITIALIZERS.split() and "trainable" not in config:  # `Identity` is a layer too
        dropped.add("dtype")
    names = _RENAMED_OPTIONS.get(kind, {})
    config = {names.get(key, key): value for key, value in config.items() if key not in dropped} | options
    if kind == "BatchNormalization" and isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        (config["axis"],) = config["axis"]
    if config.get("reduction") == "auto":
        config["reduction"] = "sum_over_batch_size"
    return kind, config


def _with_old_meaning(kind: str, config: Config, origin: Origin) -> tuple[str, Config]:
    if kind in ("GRU", "GRUCell"):  # before it had this option, it reset first
        config.setdefault("reset_after", not origin.is_standalone)
    if kind in ("LSTM", "GRU", "LSTMCell", "GRUCell") and origin.standalone_before(2, 3):
        config.setdefault("recurrent_activation", _ACTIVATIONS["hard_sigmoid"])
    if kind == "UpSampling2D" and config.get("interpolation") == "bilinear":
        return _bilinear_upsampling(config, origin), config
    if kind == "Resizing" and origin.has_integers:
        return variants.name(kind), config
    return _masking_as_it_did(kind, origin) if origin.has_masks else kind, config


def _bilinear_upsampling(config: Config, origin: Origin) -> str:
    if origin.backend == "theano":
        raise ValueError(f"layer {config.get('name')!r} uses Theano's bilinear upsampling, which is not supported.")
    if origin.version == (2, 2, 4) and not origin.is_standalone:
        warnings.warn(
            f"Layer {config.get('name')!r} upsamples as in TensorFlow 1.15 to 2.1. Earlier releases, whose files have "
            "the same version, shifted the image by up to half a pixel.",
            stacklevel=2,
        )
    return variants.name("UpSampling2D") if origin.is_standalone else "UpSampling2D"


def _masking_as_it_did(kind: str, origin: Origin) -> str:
    if kind == "MultiHeadAttention":
        return variants.name(kind, early=origin.version < (2, 10))
    differs = {"Softmax": origin.version < (2, 4), "Bidirectional": origin.is_standalone}
    return variants.name(kind) if differs.get(kind, kind in variants.MASKING_OTHERWISE) else kind
