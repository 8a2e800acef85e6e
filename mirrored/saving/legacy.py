"""Keras's whole-model `.h5` layout. What only we need is under `/mirrored`, where Keras does not look."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from mirrored.saving.contents import FORMAT_VERSION, Contents, Stored
from mirrored.saving.hdf5 import Group, open_root

_KERAS_VERSION = "3.0.0"  # the dialect of the configs
_OWN = "top_level_model_weights"
_NAMES_PER_ATTRIBUTE = 4000  # an attribute holds 64 KiB, and a name takes 16 bytes of it


def write(path: Path, contents: Contents) -> None:
    with h5py.File(path, "w") as file:
        file.attrs["mirrored_format_version"] = FORMAT_VERSION
        file.attrs["keras_version"], file.attrs["backend"] = _KERAS_VERSION, "mirrored"
        file.attrs["model_config"] = json.dumps(contents.model_config)
        if contents.compile_config:
            config = _renamed(contents.compile_config, "optimizer", "optimizer_config")
            file.attrs["training_config"] = json.dumps(config)
        weights = file.create_group("model_weights")
        weights.attrs["keras_version"], weights.attrs["backend"] = _KERAS_VERSION, "mirrored"
        _write_names(weights, "layer_names", list(contents.layers))
        for name, arrays in [*contents.layers.items(), (_OWN, contents.own_weights)]:
            _write_arrays(weights.create_group(name), arrays)
        if contents.optimizer:
            _write_arrays(file.create_group("optimizer_weights"), contents.optimizer)
        ours = file.create_group("mirrored")
        ours.attrs["structure"] = json.dumps(contents.structure)
        _write_arrays(ours.create_group("loss_scale"), contents.loss_scale)
        _write_arrays(ours.create_group("seeds"), contents.seeds)


def _write_arrays(group: Any, arrays: Sequence[Stored]) -> None:
    names = []
    for index, array in enumerate(arrays):
        names.append(f"{array.path}_{index}" if array.path in group else array.path)
        group.create_dataset(names[-1], data=array.numpy())
    _write_names(group, "weight_names", names)


def _write_names(group: Any, attribute: str, names: list[str]) -> None:
    if len(names) <= _NAMES_PER_ATTRIBUTE:
        group.attrs[attribute] = names
        return
    for part, start in enumerate(range(0, len(names), _NAMES_PER_ATTRIBUTE)):
        group.attrs[f"{attribute}{part}"] = names[start : start + _NAMES_PER_ATTRIBUTE]


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    """The arrays can be fetched until the block ends."""
    with open_root(path) as root:
        if (version := root.attribute("mirrored_format_version") or 0) > FORMAT_VERSION:
            raise ValueError(f"it has format {version}, and {FORMAT_VERSION} is the newest known. Upgrade mirrored.")
        if str(root.attribute("keras_version")).startswith(("1.", "2.")):
            raise ValueError("files from Keras 2 are not supported. Save the model again with Keras 3.")
        if (model_config := root.attribute("model_config")) is None:
            raise ValueError("it has no `model_config`, so it is not a whole model.")
        weights = root.group("model_weights")
        contents = Contents(
            json.loads(model_config),
            _renamed(json.loads(root.attribute("training_config") or "{}"), "optimizer_config", "optimizer"),
            {name: _arrays(weights.group(name)) for name in weights.names("layer_names")},
            _arrays(weights.group(_OWN)) if _OWN in weights else [],
            _arrays(root.group("optimizer_weights")) if "optimizer_weights" in root else [],
        )
        if "mirrored" in root:
            ours = root.group("mirrored")
            contents.structure = json.loads(ours.attribute("structure"))
            contents.loss_scale, contents.seeds = (
                _arrays(ours.group("loss_scale")),
                _arrays(ours.group("seeds")),
            )
        yield contents


def _arrays(group: Group) -> list[Stored]:
    return [group.dataset(name) for name in group.names("weight_names")]


def _renamed(config: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new if key == old else key: value for key, value in config.items()}
