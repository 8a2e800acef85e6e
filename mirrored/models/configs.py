"""Functional graphs as configs in Keras 3's dialect, and back."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from mirrored import naming, tree
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor, constant
from mirrored.layers.context import setting
from mirrored.layers.inputs import InputLayer
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import KerasTensor, LayerCall
from mirrored.models.network import Network
from mirrored.serialization import serialize
from mirrored.variables import Variable

Config = dict[str, Any]

_shared: ContextVar[dict[Any, Any] | None] = ContextVar("shared_layers", default=None)


@contextmanager
def sharing() -> Iterator[dict[Any, Any]]:
    """Inside, layers are numbered, so that one that several nested models use comes back as one."""
    known = _shared.get()
    known = {} if known is None else known
    with setting(_shared, known):
        yield known


def layer_entry(layer: Layer) -> Config:
    with sharing() as numbers:
        number = numbers.setdefault(layer, len(numbers))
        return {**serialize(layer), "mirrored_id": number}


def entry_layer(entry: Config) -> Layer:
    with sharing() as layers:
        number = entry.get("mirrored_id", object())
        if number not in layers:
            layer = catalog.get({key: entry.get(key) for key in ("class_name", "registered_name", "config")})
            if not isinstance(layer, Layer):
                raise ValueError(f"{entry['class_name']!r} is not a layer.")
            layer.name = entry.get("name", layer.name)
            naming.reserve(layer.name)
            layers[number] = layer
        return layers[number]


def _first_output_index(entry: Config) -> int:
    """In `output_layers`, and only there, Keras counts the calls of a nested Functional from 1."""
    return int("output_layers" in entry["config"])


def network_config(network: Network) -> Config:
    calls: dict[Layer, list[LayerCall]] = defaultdict(list)
    for call in network.calls:
        calls[call.layer].append(call)
    with sharing():
        entries = {layer: layer_entry(layer) | {"name": layer.name} for layer in network.layers}

    def reference(x: KerasTensor, is_output: bool = False) -> list[Any]:
        call = network.producer(x)
        index = calls[call.layer].index(call) + is_output * _first_output_index(entries[call.layer])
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
            items = [encode(item) for item in value]
            return items if isinstance(value, list) else _tagged("tuple", {"value": items})
        return _encode_constant(value)

    for layer, entry in entries.items():
        entry["inbound_nodes"] = [
            {"args": encode(list(call.args)), "kwargs": encode(call.kwargs)} for call in calls[layer] if call.inputs
        ]
    return {
        "layers": list(entries.values()),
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
    """A call needs the outputs of one that has not been made."""


class _Connector:
    """Makes the calls of a config again, each as soon as its inputs exist."""

    def __init__(self, entries: list[Config]) -> None:
        self.entries = {entry["name"]: entry for entry in entries}
        if len(self.entries) < len(entries):
            raise ValueError("Two layers of the model have the same name.")
        with sharing():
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
                    args, kwargs = self.decode([nodes[name][0]["args"], nodes[name][0]["kwargs"]])
                    self.outputs[name].append(tree.flatten(self.layers[name](*args, **kwargs)))
                    nodes[name].popleft()
                    ready += waiting.pop(name, [])
            except _NotYet as blocked:
                waiting[blocked.args[0]].append(name)
        if stuck := [name for name in nodes if nodes[name]]:
            raise ValueError(f"The layers {stuck[:5]} wait for inputs that no layer gives.")

    def decode(self, value: Any) -> Any:
        match value:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, call, position]}}:
                if call >= len(self.outputs.get(name, ())):
                    raise _NotYet(name)
                return self.outputs[name][call][position]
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
                return [self.decode(item) for item in value]
        return value

    def tensors(self, references: Any) -> Any:
        match references:
            case [str(name), call, position]:
                return self.outputs[name][call - _first_output_index(self.entries[name])][position]
            case dict():
                return {key: self.tensors(item) for key, item in references.items()}
        return [self.tensors(item) for item in references]


def connect(config: Config) -> tuple[Any, Any]:
    """The inputs and outputs of a new graph like the one that `network_config` described."""
    connector = _Connector(config["layers"])
    connector.connect()
    return connector.tensors(config["input_layers"]), connector.tensors(config["output_layers"])
