"""Models to the contents of a file, and back."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mirrored.layers.context import setting, weight_limit
from mirrored.layers.layer import Layer
from mirrored.models import configs
from mirrored.models.network import check_names
from mirrored.random import SeedGenerator
from mirrored.saving import files
from mirrored.saving.contents import Contents, Stored
from mirrored.serialization import custom_object_scope, serialize
from mirrored.training.trainer import Trainer
from mirrored.variables import Variable


def save_model(
    model: Any, filepath: str | os.PathLike[str], overwrite: bool = True, include_optimizer: bool = True
) -> None:
    """Write a model's architecture, weights and training state to a `.h5` file, atomically."""
    path = Path(filepath)
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists already. Pass `overwrite=True` to replace it.")
    if not model.built and not model.weights:
        raise ValueError(f"Model {model.name!r} is not built yet. Call it on an input before saving it.")
    check_names(model.layers)
    optimizer = model.optimizer if include_optimizer else None
    contents = Contents(
        model_config=serialize(model),
        compile_config=model.get_compile_config() if include_optimizer else {},
        layers={layer.name: [*_file_order(layer)] for layer in model.layers},
        own_weights=[*_own_file_order(model)],
        optimizer=[*optimizer.variables] if optimizer else [],
        loss_scale=[*optimizer.loss_scale_variables] if optimizer else [],
        seeds=[*_seeds(model)],
        structure=_structure(model, set()),
    )
    files.write(path, contents)


def load_model(
    filepath: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """The model in a `.h5` file of ours or of Keras 3, ready to go on training unless `compile` is false.

    Your own classes and functions must be registered, or named in `custom_objects`. No code in a file is
    ever run, whatever `safe_mode` says.
    """
    with files.read(Path(filepath)) as contents, custom_object_scope(custom_objects):
        model = _rebuild(contents)
        _load_weights(model, contents)
        if contents.seeds:
            _assign("the random state", _seeds(model), contents.seeds)
        if compile and contents.compile_config:
            model.compile_from_config(contents.compile_config)
            if model.optimizer is not None:
                _load_optimizer(model, contents)
    model._remember_scope()
    return model


def _file_order(layer: Layer) -> list[Variable]:
    return layer.trainable_weights + layer.non_trainable_weights


def _own_file_order(model: Layer) -> list[Variable]:
    return sorted(model._own_weights(), key=lambda weight: not weight.trainable)


def _seeds(model: Layer) -> list[Variable]:
    return [generator.state for generator in model._flatten_attributes(SeedGenerator)]


def _structure(layer: Layer, seen: set[Layer]) -> dict[str, Any]:
    """What configs leave out: the shapes that each layer was built for, and what is frozen."""
    seen.add(layer)
    return {
        "shapes": serialize(layer._build_shapes),
        "trainable": layer.trainable,
        "trainable_weights": [bool(weight.trainable) for weight in layer._own_weights()],
        "layers": [None if child in seen else _structure(child, seen) for child in layer._sublayers()],
    }


def _restore_structure(layer: Layer, structure: dict[str, Any]) -> None:
    if not layer.built and structure["shapes"] is not None:
        layer._build_with(structure["shapes"])
    weights, children = layer._own_weights(), layer._sublayers()
    if (len(weights), len(children)) != (len(structure["trainable_weights"]), len(structure["layers"])):
        raise ValueError(
            f"layer {layer.name!r} has {len(weights)} weights and {len(children)} layers, but was saved with "
            f"{len(structure['trainable_weights'])} and {len(structure['layers'])}. Has its class changed?"
        )
    layer._trainable = bool(structure["trainable"])
    for weight, trainable in zip(weights, structure["trainable_weights"], strict=True):
        weight.trainable = bool(trainable)
    for child, saved in zip(children, structure["layers"], strict=True):
        if saved is not None:
            _restore_structure(child, saved)


def _rebuild(contents: Contents) -> Any:
    arrays = [array for group in [*contents.layers.values(), contents.own_weights] for array in group]
    with setting(weight_limit, max((math.prod(array.shape) for array in arrays), default=0)):
        model = configs.entry_layer(contents.model_config)
        if not isinstance(model, Trainer):
            raise ValueError(f"it holds a {type(model).__name__}, which is not a model.")
        if contents.structure is not None:
            _restore_structure(model, contents.structure)
    return model


def _load_weights(model: Any, contents: Contents) -> None:
    """Layers that have weights are paired by position, as in Keras."""
    layers = [layer for layer in model.layers if layer.weights]
    groups = [arrays for arrays in contents.layers.values() if arrays]
    if len(layers) != len(groups):
        raise ValueError(f"the model has {len(layers)} layers with weights, but the file has {len(groups)}.")
    for layer, arrays in zip(layers, groups, strict=True):
        _assign(f"layer {layer.name!r}", _file_order(layer), arrays)
    _assign(f"model {model.name!r}", _own_file_order(model), contents.own_weights)


def _load_optimizer(model: Any, contents: Contents) -> None:
    optimizer = model.optimizer
    if len(contents.optimizer) > len(optimizer.variables):  # it has slots, so it has trained
        optimizer.build(model.trainable_weights)
    if [array.shape for array in contents.optimizer] == [v.shape for v in optimizer.variables]:
        _assign("the optimizer", optimizer.variables, contents.optimizer)
    elif contents.optimizer:
        warnings.warn(
            "The saved optimizer state does not fit the trainable weights, so the optimizer starts afresh. "
            "This happens when layers are frozen or thawed between training and saving.",
            stacklevel=3,
        )
    if contents.loss_scale and optimizer.loss_scale_variables:
        _assign("the loss scale", optimizer.loss_scale_variables, contents.loss_scale)


def _assign(owner: str, variables: Sequence[Variable], arrays: Sequence[Stored]) -> None:
    wanted, found = [v.shape for v in variables], [array.shape for array in arrays]
    if wanted != found:
        raise ValueError(f"{owner} needs arrays of shapes {wanted}, but the file has {found}.")
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array.numpy())
