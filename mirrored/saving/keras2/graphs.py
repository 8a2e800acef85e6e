"""How a config connects its layers: Keras 2's lists of references, and its first layer with the input's shape."""

from typing import Any

from mirrored.saving.contents import Config
from mirrored.saving.keras2 import tf_graphs

_CONSTANT = "_CONSTANT_VALUE"  # in place of a layer's name, where the argument is not a tensor
_TAKE_STATES = ("RNN", "SimpleRNN", "LSTM", "GRU", "Bidirectional")


def with_input(config: Config) -> Config:
    """Give a Sequential an `InputLayer`. In Keras 2, its first layer held the input's shape and dtype."""
    first = config["layers"][0] if config.get("layers") else {"config": {}}
    if "batch_input_shape" not in first["config"] or first["class_name"] == "InputLayer":
        return config
    options = {"name": f"{first['config'].get('name')}_input", "batch_shape": first["config"]["batch_input_shape"]}
    if first["config"].get("dtype") in ("int32", "int64", "float64", "string"):
        options["dtype"] = first["config"]["dtype"]
    return {**config, "layers": [{"class_name": "InputLayer", "config": options}, *config["layers"]]}


def upgraded(config: Config) -> Config:
    """The config of a functional model, whose layers' own configs are upgraded already."""
    entries = {entry["name"]: entry for entry in config["layers"]}
    nodes = [node for entry in entries.values() for node in entry["inbound_nodes"]]
    if any(not (isinstance(node, dict) and "args" in node) for node in nodes):
        _renumber(config, entries, nodes)
        for entry in entries.values():
            entry["inbound_nodes"] = [_node(node, entries) for node in entry["inbound_nodes"]]
            _move_options_to_calls(entry)
        outputs = [name for name, *_ in _references(config["output_layers"], entries)]
        config["layers"] = tf_graphs.translated(config["layers"], outputs)
    for key in ("input_layers", "output_layers"):
        if isinstance(config[key], list) and len(config[key]) == 1:
            (config[key],) = config[key]
    return config


def _move_options_to_calls(entry: Config) -> None:
    """Initial states used to follow the sequence in one list, and attention was causal by an option of the layer."""
    kind = entry["class_name"].removeprefix("Keras2>")
    is_causal = kind in ("Attention", "AdditiveAttention") and entry["config"].pop("causal", False)
    for node in entry["inbound_nodes"]:
        if is_causal:
            node["kwargs"]["use_causal_mask"] = True
        if kind in _TAKE_STATES and node["kwargs"].get("constants") is None:
            node["kwargs"].pop("constants", None)
        if kind in _TAKE_STATES and isinstance(node["args"][0], list):
            node["args"][0], *node["kwargs"]["initial_state"] = node["args"][0]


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
    """Convert call indices. Keras 2 numbers most nested models' calls from 1, which shows as no reference to call 0."""
    outputs = _references(config["output_layers"], entries)
    references = _references(nodes, entries) + outputs
    from_zero = {name for name, call, *_ in references if call == 0}
    for reference in references:
        reference[1] -= reference[0] not in from_zero and "layers" in entries[reference[0]]["config"]
    for reference in outputs:  # here Keras 3 counts from 1 too
        reference[1] += "output_layers" in entries[reference[0]]["config"]


def _node(node: Any, entries: Config) -> Config:
    """Each part of the first argument is `[layer, call, position, keywords]`, all with the same keywords."""
    keywords: list[Config] = []

    def decoded(value: Any) -> Any:
        match value:
            case [str(name), int(), item, *rest] if name == _CONSTANT or _is_reference(value, entries):
                keywords.extend(rest[:1])
                tensor = {"class_name": "__keras_tensor__", "config": {"keras_history": value[:3]}}
                return decoded(item) if name == _CONSTANT else tensor
            case {"class_name": "__tuple__", "items": items} | {"class_name": "TensorShape", "items": items}:
                return decoded(items)
            case dict():
                return {key: decoded(item) for key, item in value.items()}
        return [decoded(item) for item in value] if isinstance(value, list) else value

    argument = decoded(node[0] if isinstance(node, list) and len(node) == 1 else node)
    return {"args": [argument], "kwargs": decoded(keywords[0]) if keywords else {}}
