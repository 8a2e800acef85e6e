"""Models to files, and back."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

from mirrored import naming
from mirrored.cluster.joining import joined
from mirrored.cluster.team import Team
from mirrored.devices.device import placement_in_force
from mirrored.layers.categories import IntegerLookup
from mirrored.layers.context import setting, weight_limit
from mirrored.layers.layer import catalog
from mirrored.layers.text.vocabulary import VocabularyLayer
from mirrored.saving import describing, files, keras2, matching, optimizer_states, structure, vetting
from mirrored.saving.contents import Config, Contents
from mirrored.saving.matching import Pairs
from mirrored.serialization import custom_object_scope, reviving
from mirrored.variables import Variable

FilePath = str | os.PathLike[str]


def save_model(
    model: Any, filepath: FilePath, overwrite: bool = True, zipped: bool | None = None, include_optimizer: bool = True
) -> None:
    """Write a model's architecture, weights and training state to a `.keras` or `.h5` file, atomically."""
    path = Path(filepath)
    if zipped is False:
        raise ValueError("`zipped=False` is not supported: a folder cannot be replaced atomically. Leave it out.")
    if path.name.endswith(".weights.h5"):
        raise ValueError(f"Cannot save {path}: that name is for weights alone. Call `save_weights`, or use `.keras`.")
    with (team := _team_of(model)).in_turn("write", path):
        if team.is_chief:
            contents = _contents(model, path, overwrite, include_optimizer)
            contents.model_config = describing.model_config(model)
            contents.compile_config = describing.compile_config(model) if include_optimizer else {}
            files.write(path, contents)


def save_weights(model: Any, filepath: FilePath, overwrite: bool = True, max_shard_size: float | None = None) -> None:
    """Write a model's weights and training state to a `.weights.h5` file, atomically.

    Any other name that ends in `.h5` gets Keras 2's layout, and no optimizer state.
    """
    path = Path(filepath)
    if max_shard_size is not None:
        raise ValueError("`max_shard_size` is not supported. Leave it out: arrays are written one at a time.")
    if path.suffix not in (".h5", ".hdf5"):
        raise ValueError(f"Cannot save {path}: the name must end in `.weights.h5`. For a whole model, call `save`.")
    with (team := _team_of(model)).in_turn("write", path):
        if team.is_chief:
            files.write(path, _contents(model, path, overwrite, files.is_keyed(path)))


def _team_of(model: Any = None) -> Team:
    """In a job of several workers, files are the chief's, except those of a model that is set to run alone."""
    placement = placement_in_force() or getattr(model, "_placement", None)
    return placement.team if placement else joined()


def _contents(model: Any, path: Path, overwrite: bool, include_optimizer: bool) -> Contents:
    contents = Contents({}, files.is_keyed(path))
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists already. Pass `overwrite=True` to replace it.")
    _require_built(model, "saving it")
    contents.optimizers = optimizer_states.collect(model) if include_optimizer else {}
    contents.seeds, contents.structure = structure.seeds(model), structure.describe(model)
    if contents.keyed:
        contents.layers = {**structure.own_weights_by_path(model)}
        return contents
    contents.own_weights = matching.own_file_order(model)
    contents.positions[""] = _positions(matching.own_file_order(model), model._own_weights())
    for layer in model.layers:
        if layer.name in contents.layers:
            raise ValueError(f"Cannot save {path}: two layers are called {layer.name!r}. Rename one, or use `.keras`.")
        contents.layers[layer.name] = order = matching.file_order(layer)
        contents.positions[layer.name] = _positions(order, layer.weights)
    return contents


def _positions(order: list[Variable], weights: list[Variable]) -> list[int]:
    positions = {weight: position for position, weight in enumerate(weights)}
    return [positions[weight] for weight in order]


def _require_built(model: Any, action: str) -> None:
    if not model.built and not model.weights:
        raise ValueError(f"Model {model.name!r} is not built yet. Call it on an input before {action}.")


def load_model(
    filepath: FilePath, custom_objects: dict[str, Any] | None = None, compile: bool = True, safe_mode: bool = True
) -> Any:
    """The model in a `.keras` or `.h5` file of ours or of Keras, ready to go on training unless `compile` is false.

    Your own classes and functions must be registered, or named in `custom_objects`. No code in a file is
    ever run, whatever `safe_mode` says.
    """
    path = Path(filepath)
    with _team_of().in_turn("read", path), files.read(path) as contents, custom_object_scope(custom_objects):
        if contents.model_config is None:
            raise ValueError("it holds weights but no `model_config`. Build the model, and call `load_weights`.")
        model, pairs = _rebuild(contents.model_config, contents), Pairs()
        matching.match_weights(model, contents, pairs)
        _match_seeds(model, contents, pairs)
        if compile:
            _compile(model, contents, pairs)
        pairs.assign(all_or_none=False)
    model._remember_scope()
    return model


def _rebuild(config: Config, contents: Contents) -> Any:
    arrays = [array for group in [*contents.layers.values(), contents.own_weights] for array in group]
    with setting(weight_limit, max((math.prod(array.shape) for array in arrays), default=0)):
        model = _revive(config, is_ours=contents.structure is not None)
        for path, part in structure.parts(model).items():
            if isinstance(part, IntegerLookup):
                part._load_vocabulary(contents.vocabularies.get(path))
            elif isinstance(part, VocabularyLayer):
                part._load_vocabulary(contents.vocabularies.get(path), contents.idf_weights.get(path))
        if contents.structure is None or hasattr(model, "build_from_config"):
            structure.build_from_config(model, config.get("build_config"))
        if contents.structure is not None:
            structure.restore(model, contents.structure)
    return model


def _revive(config: Config, is_ours: bool) -> Any:
    vetting.check(config)
    with reviving():
        model = catalog.get(config if is_ours else keras2.upgraded(config))
    if not hasattr(model, "compile_from_config"):
        raise ValueError(f"it holds a {type(model).__name__}, which is not a model.")
    naming.reserve(model.name)
    return model


def _compile(model: Any, contents: Contents, pairs: Pairs) -> None:
    if config := contents.compile_config:
        try:
            vetting.check(config)
            model.compile_from_config(config if contents.structure else keras2.upgraded(config))
        except ValueError as error:
            raise ValueError(f"{error} With `compile=False`, the model loads without this.") from error
    for path, optimizer in structure.optimizers(model).items():
        if (state := contents.optimizers.get(path)) and state.variables:
            optimizer_states.prepare(model, optimizer, state)
            if not optimizer_states.match(model, optimizer, state, pairs):
                warnings.warn(
                    f"The saved state of `{path}` does not fit the trainable weights, so it starts afresh. "
                    "This happens when Keras saves a model whose layers were frozen or thawed after training.",
                    stacklevel=3,
                )


def _match_seeds(model: Any, contents: Contents, pairs: Pairs) -> None:
    if matching.fits(seeds := structure.seeds(model), contents.seeds):
        pairs.add("the random state", seeds, contents.seeds)


def load_weights(model: Any, filepath: FilePath, skip_mismatch: bool = False, by_name: bool = False) -> None:
    """Give a built model the weights in a file of any format. If that fails, no weight changes.

    `skip_mismatch` leaves out, with a warning, what does not fit. `by_name` pairs the layers of a `.h5` file
    by name and not by position. As in Keras, an optimizer that is built already takes its state from a
    `.weights.h5` or `.keras` file too.
    """
    _require_built(model, "loading weights")
    with _team_of().in_turn("read", Path(filepath)), files.read(Path(filepath)) as contents:
        if by_name and contents.keyed:
            raise ValueError("`by_name` is for `.h5` files, and this format has no names. Try `skip_mismatch=True`.")
        pairs = Pairs(skip_mismatch)
        matching.match_weights(model, contents, pairs, by_name)
        _match_seeds(model, contents, pairs)
        for path, optimizer in structure.optimizers(model).items() if contents.keyed else ():
            state = contents.optimizers.get(path)
            if state and not optimizer_states.match(model, optimizer, state, pairs):
                warnings.warn(
                    f"The weights are loaded, but not the state of `{path}`, whose variables differ from the file's. "
                    "To go on training from there, call `optimizer.build(model.trainable_variables)` first.",
                    stacklevel=3,
                )
        pairs.assign()
    model._remember_use(placement_in_force())


def model_from_json(json_string: str, custom_objects: dict[str, Any] | None = None) -> Any:
    """A model with fresh weights, from `to_json` of ours or of Keras."""
    try:
        config = vetting.parse(json_string)
        with custom_object_scope(custom_objects):
            model = _revive(config, is_ours="keras_version" not in config)
            structure.build_from_config(model, config.get("build_config"))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"Cannot make a model from this JSON: {cause}") from error
    return model
