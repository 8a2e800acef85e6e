"""Models to files, and back."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from mirrored import naming
from mirrored.cluster.joining import joined
from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.devices.device import placement_in_force
from mirrored.layers.categories import IntegerLookup
from mirrored.layers.context import setting, weight_limit
from mirrored.layers.layer import catalog
from mirrored.layers.text.vocabulary import VocabularyLayer
from mirrored.saving import (
    by_names,
    describing,
    files,
    keras2,
    keras_slots,
    matching,
    optimizer_states,
    streams,
    structure,
    vetting,
)
from mirrored.saving.contents import Config, Contents
from mirrored.saving.keras2 import Origin
from mirrored.saving.matching import Pairs
from mirrored.serialization import custom_object_scope, reviving
from mirrored.variables import Variable

FilePath = str | os.PathLike[str] | IO[bytes]


def save_model(
    model: Any, filepath: FilePath, overwrite: bool = True, zipped: bool | None = None, include_optimizer: bool = True
) -> None:
    """Save a model's architecture, weights and training state to one file, which `load_model` reads.

    The write is atomic: a crash leaves the old file or the new one.

    - `filepath`: a path that ends in `.keras` or `.h5`, or a file that is open in binary mode, such as an `io.BytesIO`.
      An open file gets the `.keras` format unless its name ends in `.h5`.
    - `overwrite`: if false, an existing file raises `FileExistsError`.
    - `zipped`: False, which in Keras saves a folder, is not supported.
    - `include_optimizer`: whether to save the optimizer's state and the arguments of `compile`.
    """
    path, stream = _destination(filepath, "model.keras")
    if zipped is False:
        raise ValueError("`zipped=False` is not supported: a folder cannot be replaced atomically. Leave it out.")
    if path.name.endswith(".weights.h5"):
        raise ValueError(f"Cannot save {path}: that name is for weights alone. Call `save_weights`, or use `.keras`.")
    with (group := group_of(model) if stream is None else ALONE).chief_first("write", path):
        if group.is_chief:
            contents = _contents(model, path, overwrite or stream is not None, include_optimizer)
            contents.model_config = describing.model_config(model)
            contents.compile_config = describing.compile_config(model) if include_optimizer else {}
            files.write(path, contents, stream)


def save_weights(model: Any, filepath: FilePath, overwrite: bool = True, max_shard_size: float | None = None) -> None:
    """Save a model's weights and training state, but not its architecture, atomically. `load_weights` reads them.

    `filepath` ends in `.weights.h5`, or is an open binary file. Any other name that ends in `.h5` gets Keras 2's
    layout, with no optimizer state. `overwrite` is as in `save_model`. `max_shard_size` is not supported.
    """
    path, stream = _destination(filepath, "model.weights.h5")
    if max_shard_size is not None:
        raise ValueError("`max_shard_size` is not supported. Leave it out: arrays are written one at a time.")
    if path.suffix not in (".h5", ".hdf5"):
        raise ValueError(f"Cannot save {path}: the name must end in `.weights.h5`. For a whole model, call `save`.")
    with (group := group_of(model) if stream is None else ALONE).chief_first("write", path):
        if group.is_chief:
            files.write(path, _contents(model, path, overwrite or stream is not None, files.is_keyed(path)), stream)


def _destination(filepath: Any, default_name: str) -> tuple[Path, Any]:
    """The name that chooses the format, and the open file to write to if there is one."""
    if streams.is_open_file(filepath):
        return streams.name_of(filepath, default_name), filepath
    return Path(filepath), None


@contextmanager
def _reading(filepath: Any) -> Iterator[Contents]:
    """Open a model file. For a path, the chief goes first. An open file is this worker's own, so it need not wait."""
    source = filepath if streams.is_open_file(filepath) else Path(filepath)
    turn = group_of().chief_first("read", source) if isinstance(source, Path) else nullcontext()
    with turn, files.read(source) as contents:
        yield contents


def group_of(model: Any = None) -> ProcessGroup:
    """The process group whose chief reads and writes the model's files: that of its placement, or else the job's."""
    placement = placement_in_force() or getattr(model, "_placement", None)
    return placement.group if placement else joined()


def _contents(model: Any, path: Path, overwrite: bool, include_optimizer: bool) -> Contents:
    contents = Contents({}, files.is_keyed(path))
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists already. Pass `overwrite=True` to replace it.")
    _require_built(model, "saving it")
    contents.optimizers = optimizer_states.collect(model) if include_optimizer else {}
    contents.seeds, contents.structure = structure.seeds(model), structure.describe(model)
    if contents.keyed:
        contents.layers, contents.names = {**structure.own_weights_by_path(model)}, structure.names_by_path(model)
        return contents
    contents.own_weights = matching.own_file_order(model)
    contents.positions[""] = _positions(matching.own_file_order(model), model._own_weights())
    for layer in model.layers:
        if layer.name in contents.layers:
            raise ValueError(f"Cannot save {path}: two layers are called {layer.name!r}. Rename one, or use `.keras`.")
        contents.layers[layer.name] = order = matching.file_order(layer)
        contents.positions[layer.name] = _positions(order, layer.weights)
        for weight, chain in by_names.owners(layer).items():
            contents.weight_names[weight] = "/".join([*(owner.name for owner in chain or [layer]), weight.name])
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
    """Load a model from a `.keras` or `.h5` file that mirrored, Keras 3 or Keras 2 saved.

    - `filepath`: a path, or a file that is open in binary mode.
    - `custom_objects`: a dict from name to your own classes and functions that the model uses. Those that are decorated
      with `register_keras_serializable` are found without it.
    - `compile`: whether to restore the loss, metrics and optimizer too, so that training can continue.
    - `safe_mode`: ignored. Code in a file is never run.

    A file that is damaged, or that holds something unsupported, raises a `ValueError` that names it.
    """
    with _reading(filepath) as contents, custom_object_scope(custom_objects):
        if contents.model_config is None:
            raise ValueError("it holds weights but no `model_config`. Build the model, and call `load_weights`.")
        origin = _origin(contents)
        model, pairs = _rebuild(contents.model_config, contents, origin), Pairs()
        matching.match_weights(model, contents, pairs, rebuilt=True)
        _match_seeds(model, contents, pairs)
        if compile:
            _compile(model, contents, origin, pairs)
        pairs.assign(model, all_or_none=False)
    model._remember_scope()
    return model


def _origin(contents: Contents) -> Origin | None:
    """Which Keras wrote the file, or None if we did."""
    if contents.structure is not None and not str(contents.keras_version).startswith("2."):
        return None
    return Origin.of(contents.keras_version, contents.model_config, contents.backend)


def _rebuild(config: Config, contents: Contents, origin: Origin | None) -> Any:
    arrays = [array for group in [*contents.layers.values(), contents.own_weights] for array in group]
    with setting(weight_limit, max((math.prod(array.shape) for array in arrays), default=0)):
        model = _revive(config, origin)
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


def _revive(config: Config, origin: Origin | None) -> Any:
    vetting.check_work(config)
    config = keras2.upgraded_model(config, origin) if origin else config
    vetting.check_no_code(config)
    with reviving():
        model = catalog.get(config)
    if not hasattr(model, "compile_from_config"):
        raise ValueError(f"it holds a {type(model).__name__}, which is not a model.")
    naming.reserve(model.name)
    return model


def _compile(model: Any, contents: Contents, origin: Origin | None, pairs: Pairs) -> None:
    if config := contents.compile_config:
        try:
            vetting.check_work(config)
            vetting.check_no_code(config)
            outputs = len(getattr(model, "outputs", None) or ())
            model.compile_from_config(keras2.upgraded_compile_config(config, origin, outputs) if origin else config)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{str(error).removesuffix('.')}. With `compile=False`, the model loads without this."
            ) from error
    for path, optimizer in structure.optimizers(model).items():
        if (state := contents.optimizers.get(path)) and state.variables:
            if origin:
                state = keras_slots.arranged(model, optimizer, state, pairs.sources(), origin)
            optimizer_states.prepare(model, optimizer, state)
            if not optimizer_states.match(model, optimizer, state, pairs):
                warnings.warn(
                    f"The saved state of `{path}` does not fit the trainable weights, so it starts afresh: it has "
                    f"{len(state.variables)} arrays, and {type(optimizer).__name__} needs {len(optimizer.variables)}. "
                    "One cause is a file from Keras whose layers were frozen or thawed after training.",
                    stacklevel=3,
                )


def _match_seeds(model: Any, contents: Contents, pairs: Pairs) -> None:
    if matching.fits(seeds := structure.seeds(model), contents.seeds):
        pairs.add("the random state", seeds, contents.seeds)


def load_weights(model: Any, filepath: FilePath, skip_mismatch: bool = False, by_name: bool = False) -> None:
    """Load the weights from a `.weights.h5`, `.keras` or `.h5` file into a built model. On failure, no weight changes.

    - `skip_mismatch`: skip the weights that do not fit, with a warning, in place of raising.
    - `by_name`: match the layers of a `.h5` file by name and not by position.

    As in Keras, an optimizer that is already built also takes its state from a `.weights.h5` or `.keras` file.
    """
    _require_built(model, "loading weights")
    with _reading(filepath) as contents:
        if by_name and contents.keyed:
            raise ValueError("`by_name` is for `.h5` files, and this format has no names. Try `skip_mismatch=True`.")
        pairs = Pairs(skip_mismatch)
        matching.match_weights(model, contents, pairs, by_name)
        _match_seeds(model, contents, pairs)
        origin = _origin(contents)
        if origin and origin.is_keras_2:
            keras2.warn_of_changed_activations(model, contents, origin, pairs.sources())
        for path, optimizer in structure.optimizers(model).items() if contents.keyed else ():
            state = contents.optimizers.get(path)
            if state and origin and origin.is_keras_2 and optimizer.built:
                state = keras_slots.arranged(model, optimizer, state, pairs.sources(), origin)
            if state and not optimizer_states.match(model, optimizer, state, pairs):
                warnings.warn(
                    f"The weights are loaded, but not the state of `{path}`, whose variables differ from the file's. "
                    "To go on training from there, call `optimizer.build(model.trainable_variables)` first.",
                    stacklevel=3,
                )
        pairs.assign(model)
    model._remember_use(placement_in_force())


def model_from_json(json_string: str, custom_objects: dict[str, Any] | None = None) -> Any:
    """Build a model with new initial weights from the text that `to_json` returned, here or in Keras.

    `custom_objects` is as in `load_model`.
    """
    try:
        config = vetting.parse(json_string)
        with custom_object_scope(custom_objects):
            is_from_keras = "keras_version" in config or keras2.spells_as_keras_2(config)
            origin = Origin.of(config.get("keras_version"), config, config.get("backend")) if is_from_keras else None
            model = _revive(config, origin)
            structure.build_from_config(model, config.get("build_config"))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"Cannot make a model from this JSON: {cause}") from error
    return model
