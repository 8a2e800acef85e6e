"""Keras's `.h5` layout, for a whole model or for weights alone: a group for each layer, matched by position."""

import json
import re
from typing import Any

from mirrored.saving import extras
from mirrored.saving.contents import KERAS_VERSION, Arrays, Config, Contents, OptimizerState
from mirrored.saving.hdf5 import Group
from mirrored.saving.writer import Writer

_OWN = "top_level_model_weights"
_NAMES_PER_ATTRIBUTE = 4000  # an attribute holds 64 KiB, and a name takes 16 bytes of it


def write(writer: Writer, contents: Contents) -> None:
    root = weights = writer.root
    if contents.model_config is not None:
        root.attrs["model_config"] = json.dumps(contents.model_config)
        weights = root.create_group("model_weights")
        if contents.compile_config:
            config = _renamed(contents.compile_config, "optimizer", "optimizer_config")
            root.attrs["training_config"] = json.dumps(config)
        if "optimizer" in contents.optimizers:
            _write_arrays(writer, root.create_group("optimizer_weights"), contents.optimizers["optimizer"].variables)
    for group in (root, weights):
        group.attrs["keras_version"], group.attrs["backend"] = KERAS_VERSION, "mirrored"
    _write_names(weights, "layer_names", list(contents.layers))
    for name, arrays in [*contents.layers.items(), (_OWN, contents.own_weights)]:
        _write_arrays(writer, weights.create_group(name), arrays)
    extras.write(writer, contents)


def _write_arrays(writer: Writer, group: Any, variables: Arrays) -> None:
    names = []
    for index, variable in enumerate(variables):
        name = "/".join(part for part in variable.path.split("/") if part.strip(".")) or "variable"
        while name in group:
            name = f"{name}_{index}"
        writer.array(group, name, variable)
        names.append(name)
    _write_names(group, "weight_names", names)


def _write_names(group: Any, attribute: str, names: list[str]) -> None:
    if len(names) <= _NAMES_PER_ATTRIBUTE:
        group.attrs[attribute] = names
        return
    for part, start in enumerate(range(0, len(names), _NAMES_PER_ATTRIBUTE)):
        group.attrs[f"{attribute}{part}"] = names[start : start + _NAMES_PER_ATTRIBUTE]


def recognizes(root: Group) -> bool:
    return any(map(root.has_attribute, ("model_config", "layer_names", "layer_names0"))) or "model_weights" in root


def read(root: Group) -> Contents:
    keras_version = str(root.attribute("keras_version"))
    if keras_version.startswith(("0.", "1.")):
        raise ValueError("files from Keras 1 are not supported. Save the model again with Keras 2 or 3.")
    weights = root.group("model_weights") if "model_weights" in root else root
    contents = Contents(
        {name: weights.listed(name) for name in weights.names("layer_names")},
        keyed=False,
        own_weights=weights.listed(_OWN) if _OWN in weights else (),
        model_config=root.json("model_config"),
        compile_config=_renamed(root.json("training_config") or {}, "optimizer_config", "optimizer"),
    )
    if "optimizer_weights" in root and extras.GROUP not in root:
        contents.optimizers["optimizer"] = _optimizer(root.listed("optimizer_weights"), keras_version.startswith("2."))
    extras.read(root, contents)
    return contents


def _optimizer(arrays: Arrays, from_keras_2: bool) -> OptimizerState:
    if len(arrays) > 4 and arrays[3].path.endswith("/dynamic_scale"):
        return OptimizerState(arrays[4:], arrays[2:4])
    first, second = ([a for a in arrays if re.search(rf"/{slot}(_\d+)?:0$", a.path)] for slot in "mv")
    if from_keras_2 and first and len(first) == len(second):  # before 2.11, Adam's moments were not interleaved
        moments = [array for pair in zip(first, second, strict=True) for array in pair]
        arrays = [arrays[0], *moments, *arrays[1 + len(moments) :]]
    return OptimizerState(arrays, from_keras_2=from_keras_2)


def _renamed(config: Config, old: str, new: str) -> Config:
    return {new if key == old else key: value for key, value in config.items()}
