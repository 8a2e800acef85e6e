"""Bringing the configs of Keras 2, and of early Keras 3, into today's dialect."""

from typing import Any

from mirrored.saving.contents import Config
from mirrored.serialization import find_custom

_RENAMED = {"Model": "Functional", "LossScaleOptimizerV3": "LossScaleOptimizer"}
_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint", "groups")
_RECURRENT = ("implementation", "input_length", "input_dim")
# Options that never changed a result.
_LEFTOVERS = {
    "DepthwiseConv1D": _KERNEL,
    "DepthwiseConv2D": _KERNEL,
    "SeparableConv1D": _KERNEL,
    "SeparableConv2D": _KERNEL,
    "Embedding": ("input_length",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Lambda": ("function_type", "module", "output_shape_type", "output_shape_module"),
    **dict.fromkeys(("LSTM", "GRU", "SimpleRNN", "LSTMCell", "GRUCell"), _RECURRENT),
}
# Options that are gone, each with the value that switched it off. With any other, the constructor refuses it.
_SWITCHED_OFF = {"time_major": False, "decay": 0, "groups": 1}


def upgraded(value: Any) -> Any:
    """A config that is in today's dialect already comes back the same."""
    if isinstance(value, list):
        return [upgraded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__tuple__" and "items" in value:
        return upgraded(value["items"])
    if not isinstance(value.get("class_name"), str) or not isinstance(value.get("config"), dict | list):
        return {key: upgraded(item) for key, item in value.items()}
    kind, config = str(_RENAMED.get(value["class_name"], value["class_name"])), value["config"]
    if kind == "Sequential":
        config = _with_input({"layers": config} if isinstance(config, list) else config)
    config = upgraded(config)
    if isinstance(config, dict):
        config = _graph(config) if "output_layers" in config else _options(kind, config)
    return {**value, "class_name": kind, "config": config}


def _with_input(config: Config) -> Config:
    """The first layer used to hold the input's shape."""
    first = config["layers"][0] if config.get("layers") else {"config": {}}
    if "batch_input_shape" not in first["config"] or first["class_name"] == "InputLayer":
        return config
    options = {"name": f"{first['config'].get('name')}_input", "batch_shape": first["config"]["batch_input_shape"]}
    return {**config, "layers": [{"class_name": "InputLayer", "config": options}, *config["layers"]]}


def _options(kind: str, config: Config) -> Config:
    shape = config.pop("batch_input_shape", None)
    if find_custom(kind):
        return config
    if kind == "InputLayer" and shape is not None:
        config["batch_shape"] = shape
    if kind == "LeakyReLU" and "alpha" in config:
        config["negative_slope"] = config.pop("alpha")
    if kind == "BatchNormalization" and isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        (config["axis"],) = config["axis"]
    if config.get("reduction") == "auto":
        config["reduction"] = "sum_over_batch_size"
    if "lr" in config:
        config["learning_rate"] = config.pop("lr")
    off = [key for key, unused in _SWITCHED_OFF.items() if config.get(key) == unused]
    return {key: item for key, item in config.items() if key not in (*_LEFTOVERS.get(kind, ()), *off)}


def _graph(config: Config) -> Config:
    entries = {entry["name"]: entry for entry in config["layers"]}
    nodes = [node for entry in entries.values() for node in entry["inbound_nodes"]]
    if any(not (isinstance(node, dict) and "args" in node) for node in nodes):
        _renumber(config, entries, nodes)
        for entry in entries.values():
            entry["inbound_nodes"] = [_node(node, entries) for node in entry["inbound_nodes"]]
    for key in ("input_layers", "output_layers"):
        if isinstance(config[key], list) and len(config[key]) == 1:
            (config[key],) = config[key]
    return config


def _references(value: Any, entries: Config) -> list[list[Any]]:
    """Every `[layer, call, position]` in `value`, with those in the keyword arguments that may follow one."""
    found = [value] if _is_reference(value, entries) else []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return found + [reference for item in items for reference in _references(item, entries)]


def _is_reference(value: Any, entries: Config) -> bool:
    match value:
        case [str(name), int(), int()] | [str(name), int(), int(), dict()]:
            return name in entries
    return False


def _renumber(config: Config, entries: Config, nodes: list[Any]) -> None:
    """Keras 2 counts the calls of most nested models from 1. Every call is used, so the least number tells."""
    outputs = _references(config["output_layers"], entries)
    references = _references(nodes, entries) + outputs
    from_zero = {name for name, call, *_ in references if call == 0}
    for reference in references:
        reference[1] -= reference[0] not in from_zero and "layers" in entries[reference[0]]["config"]
    for reference in outputs:  # here Keras 3 counts from 1 too
        reference[1] += "output_layers" in entries[reference[0]]["config"]


def _node(node: Any, entries: Config) -> Config:
    def tensors(value: Any) -> Any:
        if _is_reference(value, entries):
            return {"class_name": "__keras_tensor__", "config": {"keras_history": value[:3]}}
        if isinstance(value, dict):
            return {key: tensors(item) for key, item in value.items()}
        return [tensors(item) for item in value] if isinstance(value, list) else value

    first = _references(node, entries)[0]
    argument = node[0] if isinstance(node, list) and len(node) == 1 else node
    return {"args": [tensors(argument)], "kwargs": tensors(first[3] if len(first) > 3 else {})}
