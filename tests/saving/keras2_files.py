"""Writes `.h5` files in the dialect and layout of Keras 2, with h5py alone."""

import json
from dataclasses import dataclass, field

import h5py
import numpy as np


@dataclass
class Entry:
    """A layer. `weights` has its arrays by their full names, in the file's order."""

    kind: str
    config: dict
    weights: dict = field(default_factory=dict)
    node: list | None = None  # its call, if that is not on the layer before it

    @property
    def name(self):
        return self.config["name"]

    def as_json(self):
        return {"class_name": self.kind, "config": self.config}


def layer(kind, name, weights=None, node=None, **options):
    arrays = {f"{name}/{key}:0": np.asarray(array, "float32") for key, array in (weights or {}).items()}
    return Entry(kind, {"name": name, "trainable": True, **options}, arrays, node)


def dense(name, rng, inputs=3, units=3, **options):
    weights = {"kernel": rng.normal(size=(inputs, units)) / inputs**0.5, "bias": rng.normal(size=units)}
    return layer("Dense", name, weights, units=units, **options)


def sequential(shape, entries, name="stack", as_list=False):
    """Keras lists a nested model's frozen weights last. Before 2.2.3, its config was a bare list."""
    listed = [entry.as_json() for entry in entries]
    listed[0]["config"] = listed[0]["config"] | {"batch_input_shape": [None, *shape], "dtype": "float32"}
    rows = [(not e.config["trainable"] or "moving" in key, key, e.weights[key]) for e in entries for key in e.weights]
    weights = {key: array for _, key, array in sorted(rows, key=lambda row: row[0])}
    return Entry("Sequential", listed if as_list else {"name": name, "layers": listed}, weights)


def functional(shape, entries, dtype="float32"):
    source = {"name": "x", "batch_input_shape": [None, *shape], "dtype": dtype, "sparse": False}
    listed = [{"class_name": "InputLayer", "name": "x", "config": source, "inbound_nodes": []}]
    for entry in entries:
        node = entry.node or [[listed[-1]["name"], 0, 0, {}]]
        for reference in node:  # the calls of a nested model count from 1
            if any(
                e.kind == "Sequential" and [e.name] == reference[:1] for e in entries if isinstance(reference, list)
            ):
                reference[1] = 1
        listed.append(entry.as_json() | {"name": entry.name, "inbound_nodes": [node]})
    output = [entries[-1].name, int(entries[-1].kind == "Sequential"), 0]
    return Entry("Model", {"name": "graph", "layers": listed, "input_layers": [["x", 0, 0]], "output_layers": [output]})


def write(path, entries, shape=None, version="2.2.4", *, model=None, training=None, slots=None, backend="tensorflow"):
    """With no `shape` or `model`, the file has weights alone."""
    model = functional(shape, entries) if shape and not model else model
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights") if model else file
        for group in (file, root):
            group.attrs.update(keras_version=np.bytes_(version), backend=np.bytes_(backend))
        root.attrs["layer_names"] = np.array([entry.name for entry in entries], "S")
        for entry in entries:
            _write_arrays(root.require_group(entry.name), entry.weights)
        if model:
            file.attrs["model_config"] = json.dumps(model.as_json())
        if training:
            file.attrs["training_config"] = json.dumps({"loss": "mse", "metrics": [], "loss_weights": None} | training)
        if slots:
            _write_arrays(file.create_group("optimizer_weights"), slots)
    return path


def _write_arrays(group, arrays):
    group.attrs["weight_names"] = np.array(list(arrays), "S") if arrays else []
    group.update(arrays)


def for_cudnn(kernel, gates):
    """cuDNN holds each gate's matrix transposed, in a block of the untransposed shape."""
    return np.hstack([block.T.reshape(block.shape) for block in np.hsplit(kernel, gates)])
