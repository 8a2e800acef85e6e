"""Keras's `.h5` layout, for a whole model or for weights alone: a group for each layer, matched by position."""

import json
from typing import Any

from mirrored.saving import extras
from mirrored.saving.contents import KERAS_VERSION, Arrays, Config, Contents, OptimizerState
from mirrored.saving.hdf5 import Group
from mirrored.saving.writer import Writer

_OWN = "top_level_model_weights"
_RESERVED = (_OWN, "model_weights", "optimizer_weights", "mirrored", extras.GROUP, ".", "..")
_TRUE_NAMES = "mirrored_layer_names"
_NAMES_PER_ATTRIBUTE = 4000  # an attribute holds 64 KiB, and a name takes 16 bytes of it


def write(writer: Writer, contents: Contents) -> None:
    root = weights = writer.root
    groups = _group_names(list(contents.layers))
    if contents.model_config is not None:
        root.attrs["model_config"] = json.dumps(contents.model_config)
        weights = root.create_group("model_weights")
        if contents.compile_config:
            config = _renamed(contents.compile_config, "optimizer", "optimizer_config")
            root.attrs["training_config"] = json.dumps(config)
        if "optimizer" in contents.optimizers:
            variables = contents.optimizers["optimizer"].variables
            _write_arrays(writer, root.create_group("optimizer_weights"), variables, {})
    for group in (root, weights):
        group.attrs["keras_version"], group.attrs["backend"] = KERAS_VERSION, "mirrored"
    _write_names(weights, "layer_names", groups)
    if groups != list(contents.layers):
        weights.attrs[_TRUE_NAMES] = json.dumps(list(contents.layers))
    for name, arrays in zip([*groups, _OWN], [*contents.layers.values(), contents.own_weights], strict=True):
        _write_arrays(writer, weights.create_group(name), arrays, contents.weight_names)
    extras.write(writer, contents)


def _group_names(layer_names: list[str]) -> list[str]:
    """Each layer's name or, if that would be a path or one of the file's own groups, a plain one like it."""
    taken, groups = {*layer_names, *_RESERVED}, []
    for name in map(_checked, layer_names):
        if "/" in name or name in _RESERVED:
            name = name.replace("/", "_")
            while name in taken:
                name += "_"
            taken.add(name)
        groups.append(name)
    return groups


def _checked(name: str) -> str:
    if "\0" in name:
        raise ValueError(f"A `.h5` file cannot hold the name {name!r}: it has a NUL. Rename it, or use `.keras`.")
    return name


def _write_arrays(writer: Writer, group: Any, variables: Arrays, paths: dict[Any, str]) -> None:
    names = []
    for index, variable in enumerate(variables):
        path = _checked(paths.get(variable, variable.path))
        parts = [part for part in path.split("/") if part.strip(".")] or ["variable"]
        is_blocked = any(hasattr(group.get("/".join(parts[:end])), "shape") for end in range(1, len(parts)))
        name = ("_" if is_blocked else "/").join(parts)  # an array cannot be a group too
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
    weights = root.group("model_weights") if "model_weights" in root and not root.names("layer_names") else root
    keras_version, backend = (root.attribute(key) or weights.attribute(key) for key in ("keras_version", "backend"))
    if str(keras_version).startswith(("0.", "1.")):
        raise ValueError("files from Keras 1 are not supported. Save the model again with Keras 2 or 3.")
    groups = weights.names("layer_names")
    contents = Contents(
        {name: weights.listed(group) for name, group in zip(weights.json(_TRUE_NAMES) or groups, groups, strict=True)},
        keyed=False,
        own_weights=weights.listed(_OWN) if _OWN in weights else (),
        model_config=root.json("model_config"),
        compile_config=_renamed(root.json("training_config") or {}, "optimizer_config", "optimizer"),
        keras_version=keras_version and str(keras_version),
        backend=backend,
    )
    if "optimizer_weights" in root and weights is not root and extras.GROUP not in root:
        contents.optimizers["optimizer"] = _optimizer(root.listed("optimizer_weights"))
    extras.read(root, contents)
    return contents


def _optimizer(arrays: Arrays) -> OptimizerState:
    if len(arrays) > 4 and arrays[3].path.endswith("/dynamic_scale"):
        return OptimizerState(arrays[4:], arrays[2:4])
    return OptimizerState(arrays)


def _renamed(config: Config, old: str, new: str) -> Config:
    return {new if key == old else key: value for key, value in config.items()}
