"""Functional graphs as configs in Keras 3's dialect, and back."""

from collections import defaultdict, deque
from typing import Any

import numpy as np

from mirrored import naming, tree
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor, constant
from mirrored.layers.inputs import InputLayer
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.operation import Operation
from mirrored.layers.symbolic import KerasTensor, LayerCall, symbols
from mirrored.models import operations
from mirrored.models.matching import in_sorted_order
from mirrored.models.network import Network
from mirrored.serialization import reviving, serialize, with_shared_layers
from mirrored.variables import Variable

Config = dict[str, Any]


def layer_entry(layer: Layer) -> Config:
    entry = serialize(layer)
    if isinstance(layer, InputLayer):  # without it, Keras builds a Sequential that comes from a `.h5` file
        entry.pop("module", None)
    return entry


def entry_layer(entry: Config) -> Layer:
    if "inbound_nodes" in entry and (function := operations.function_of(entry)):
        layer: Layer = Operation(function)
    elif not isinstance(layer := catalog.get(entry), Layer):
        raise ValueError(f"{entry['class_name']!r} is not a layer.")
    layer.name = entry.get("name", layer.name)
    naming.reserve(layer.name)
    return layer


def _first_output_index(entry: Config) -> int:
    """In `output_layers`, and only there, Keras counts the calls of a nested Functional from 1."""
    return int("output_layers" in entry["config"])


def network_config(network: Network) -> Config:
    calls: dict[Layer, list[LayerCall]] = defaultdict(list)
    for call in network.calls:
        calls[call.layer].append(call)
    entries = with_shared_layers(lambda: [layer_entry(layer) | {"name": layer.name} for layer in network.layers])
    entry_of = dict(zip(network.layers, entries, strict=True))

    def reference(x: KerasTensor, is_output: bool = False) -> list[Any]:
        call = network.producer(x)
        index = calls[call.layer].index(call) + is_output * _first_output_index(entry_of[call.layer])
        return [
            call.layer.name,
            index,
            next((i for i, y in enumerate(tree.flatten(call.outputs)) if y is x), 0),
        ]

    def encode(value: Any) -> Any:
        if isinstance(value, KerasTensor):
            history = {"shape": list(value.shape), "dtype": value.dtype, "keras_history": reference(value)}
            return _tagged("keras_tensor", history)
        if isinstance(value, dict):
            return {key: encode(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tree.rebuild(value, map(encode, value))
        return _encode_constant(value)

    def node(entry: Config, call: LayerCall) -> Config:
        args, kwargs = list(call.args), call.kwargs
        if isinstance(op := call.layer, Operation):
            options, args, kwargs = operations.split(op.function, call.args, kwargs)
            entry.update(module=operations.MODULE, class_name=operations.class_name(op.function))
            entry["config"] = {"name": op.name, **encode(options)}
        return {"args": encode(args), "kwargs": encode(kwargs)}

    for layer, entry in entry_of.items():
        entry["inbound_nodes"] = [node(entry, call) for call in calls[layer] if call.inputs]
    return {
        "layers": entries,
        "input_layers": tree.map_structure(reference, network.inputs),
        "output_layers": tree.map_structure(lambda y: reference(y, is_output=True), network.outputs),
    }


def _tagged(kind: str, config: Config) -> Config:
    return {"class_name": f"__{kind}__", "config": config}


def _encode_constant(value: Any) -> Any:
    if isinstance(value, slice):
        return _tagged("slice", serialize({"start": value.start, "stop": value.stop, "step": value.step}))
    if isinstance(value, np.ndarray | Tensor):
        array = np.asarray(value)
        return _tagged("numpy", {"value": array.tolist(), "dtype": array.dtype.name})
    if isinstance(value, Variable):
        raise ValueError(f"{value!r} is used outside any layer, so it cannot be saved. Move it into one.")
    return _tagged("ellipsis", {}) if value is ... else serialize(value)


class _NotYet(Exception):
    """Raised when a call needs the outputs of one that has not been replayed yet."""


class _Connector:
    """Replays the layer calls in a config, each as soon as its inputs exist."""

    def __init__(self, entries: list[Config]) -> None:
        self.entries = {entry["name"]: entry for entry in entries}
        if len(self.entries) < len(entries):
            raise ValueError("Two layers of the model have the same name.")
        with reviving():
            self.layers = {name: entry_layer(entry) for name, entry in self.entries.items()}
        self.outputs: dict[str, list[Any]] = {
            name: [[layer.output]] if isinstance(layer, InputLayer) else [] for name, layer in self.layers.items()
        }

    def connect(self) -> None:
        nodes = {name: deque(entry["inbound_nodes"]) for name, entry in self.entries.items()}
        ready = deque(nodes)
        waiting: dict[str, list[str]] = defaultdict(list)
        while ready:
            name = ready.popleft()
            try:
                while nodes[name]:
                    self.outputs[name].append(tree.flatten(self.call(name, nodes[name][0])))
                    nodes[name].popleft()
                    ready += waiting.pop(name, [])
            except _NotYet as blocked:
                waiting[blocked.args[0]].append(name)
        if stuck := [name for name in nodes if nodes[name]]:
            raise ValueError(f"The layers {stuck[:5]} wait for inputs that no layer gives.")

    def call(self, name: str, node: Config) -> Any:
        entry, (args, kwargs) = self.entries[name], self.decode([node["args"], node.get("kwargs", {})])
        if function := operations.function_of(entry):
            options = {key: self.decode(value) for key, value in entry["config"].items() if key != "name"}
            args, kwargs = operations.join(function, options, args, kwargs)
        if not symbols((args, kwargs)):  # it would run at once, on sizes that the file chooses
            raise ValueError(f"Layer {name!r} is called on no tensor of the graph.")
        return self.layers[name](*in_sorted_order(self.layers[name], args), **kwargs)

    def output(self, name: str, call: int, position: int) -> Any:
        calls = self.outputs.get(name, [])
        if not (0 <= call < len(calls) and 0 <= position < len(calls[call])):
            raise ValueError(f"The graph needs output {position} of call {call} of {name!r}, which does not exist.")
        return calls[call][position]

    def decode(self, value: Any) -> Any:
        match value:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, call, position]}}:
                if call >= len(self.outputs.get(name, ())):
                    raise _NotYet(name)
                return self.output(name, call, position)
            case {"class_name": "__tuple__", "config": {"value": items}}:
                return tuple(self.decode(items))
            case {"class_name": "__slice__", "config": config}:
                return slice(config["start"], config["stop"], config["step"])
            case {"class_name": "__numpy__" | "__tensor__", "config": config}:
                return constant(config["value"], dtypes.standardize(config["dtype"]))
            case {"class_name": "__ellipsis__"}:
                return ...
            case dict():
                return {key: self.decode(item) for key, item in value.items()}
            case list() | tuple():
                return tree.rebuild(value, map(self.decode, value))
        return value

    def tensors(self, references: Any) -> Any:
        match references:
            case [str(name), call, position]:
                first = _first_output_index(self.entries[name]) if name in self.entries else 0
                return self.output(name, max(call - first, min(call, 0)), position)
            case dict():
                return {key: self.tensors(item) for key, item in references.items()}
            case list() | tuple():
                return tree.rebuild(references, map(self.tensors, references))
        raise ValueError(f"{references!r} does not refer to a tensor of the graph.")


def connect(config: Config) -> tuple[Any, Any]:
    """The inputs and outputs of a new graph like the one that `network_config` described."""
    connector = _Connector(config["layers"])
    connector.connect()
    return connector.tensors(config["input_layers"]), connector.tensors(config["output_layers"])
