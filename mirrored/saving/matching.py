"""Pairing a model's weights with the arrays of a file. Nothing is assigned until everything fits."""

import re
import warnings
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mirrored.devices.device import placement_in_force
from mirrored.graph import dtypes
from mirrored.layers.layer import Layer
from mirrored.runtime.loading import Assign, assigner
from mirrored.saving import by_names, conversions, structure
from mirrored.saving.contents import Arrays, Config, Contents
from mirrored.variables import Variable


@dataclass
class Pairs:
    """Variables paired with a file's arrays, to be assigned together once all have been matched."""

    skip_mismatch: bool = False
    reordered: bool = False  # whether names overruled the order of the layers, which an optimizer's state follows
    parts: dict[Variable, Any] = field(default_factory=dict)  # the replicas' terms of each partial sum, stacked
    _pairs: deque[tuple[Variable, Any]] = field(default_factory=deque)

    def add(self, owner: str, variables: Sequence[Variable], arrays: Arrays) -> None:
        if fits(variables, arrays):
            self._pairs += zip(variables, arrays, strict=True)
        else:
            self.mismatch(f"{owner} needs arrays of shapes {_shapes(variables)}, but the file has {_shapes(arrays)}.")

    def sources(self) -> dict[Variable, Any]:
        """The array that each variable is to get."""
        return dict(self._pairs)

    def mismatch(self, problem: str) -> None:
        if not self.skip_mismatch:
            raise ValueError(problem)
        warnings.warn(f"Skipped: {problem}", stacklevel=2)

    def assign(self, model: Any, all_or_none: bool = True) -> None:
        """Assign the arrays. With `all_or_none`, test-read them all first: a rollback would need a second copy."""
        for _, array in (*self._pairs, *self.parts.items()) if all_or_none else ():
            array.check()
        placement = placement_in_force() or getattr(model, "_placement", None)
        assign = assigner([variable.storage for variable, _ in self._pairs], placement)
        try:
            self._drain(assign)
        except KeyboardInterrupt:
            if all_or_none:
                self._drain(assign)
            raise

    def _drain(self, assign: Assign) -> None:
        while self._pairs:
            variable, array = self._pairs[0]
            parts = list(self.parts[variable].numpy()) if variable in self.parts else []
            with np.errstate(all="ignore"):
                assign(variable.storage, array.numpy().astype(dtypes.to_numpy(variable.dtype), copy=False), parts)
            self._pairs.popleft()


def fits(variables: Sequence[Variable], arrays: Arrays) -> bool:
    return [variable.shape for variable in variables] == [array.shape for array in arrays]


def _shapes(items: Arrays) -> str:
    return str([item.shape for item in items[:12]]) + (f" and {len(items) - 12} more" if len(items) > 12 else "")


def file_order(layer: Layer) -> list[Variable]:
    return layer.trainable_weights + layer.non_trainable_weights


def own_file_order(model: Layer) -> list[Variable]:
    return sorted(model._own_weights(), key=lambda weight: not weight.trainable)


def match_weights(model: Any, contents: Contents, pairs: Pairs, by_name: bool = False, rebuilt: bool = False) -> None:
    """Pair a model's weights with the file's. If it was `rebuilt` from the file, even its generated names match."""
    if contents.keyed:
        _match_paths(model, contents, pairs)
        return
    layers = [layer for layer in model.layers if layer.weights]
    names = [name for name, arrays in contents.layers.items() if arrays]
    if by_name or (rebuilt and {layer.name for layer in layers} == set(names) and len(layers) == len(names) > 0):
        layers = [layer for layer in layers if contents.layers.get(layer.name)]
        names = [layer.name for layer in layers]
        if not layers:
            raise ValueError("no layer with weights has the same name in the model and in the file.")
    elif len(names) == 1 < len(layers) and len(model.weights) == len(contents.layers[names[0]]):
        layers = [model]  # the file is of a wrapper around this model, such as Keras 2's `multi_gpu_model`
    elif len(layers) == 1 < len(names) and hasattr(layers[0], "layers") and not model._own_weights():
        match_weights(layers[0], contents, pairs)
        return
    for layer, name in zip(layers, _in_order_of(layers, names), strict=True):
        _match_group(layer, name, contents, pairs)
    if model not in layers and not (by_name and not contents.own_weights):
        own, positions = model._own_weights(), contents.positions.get("")
        variables = _named(own, contents.own_weights) or _permuted(own, positions) or own_file_order(model)
        pairs.add(f"model {model.name!r}", variables, contents.own_weights)


def _in_order_of(layers: list[Layer], names: list[str]) -> list[str]:
    if len(layers) != len(names):
        raise ValueError(
            f"the model has {len(layers)} layers with weights, but the file has {len(names)}. "
            "To load only some, pass `by_name=True` to `load_weights`."
        )
    names, own = [names[i] for i in by_names.reordered(layers, names)], [layer.name for layer in layers]
    if names != own and sorted(names) == sorted(own):
        moved = [name for name, other in zip(own, names, strict=True) if name != other]
        warnings.warn(
            f"The file has the layers {moved[:5]} in another order. Their names are automatic, so they are paired "
            "by position. To pair them by name, pass `by_name=True` to `load_weights`.",
            stacklevel=2,
        )
    return names


def _named(weights: list[Variable], arrays: Arrays) -> list[Variable]:
    """The weights in the order of the arrays, if both have the same names."""
    named = {weight.name: weight for weight in weights}
    names = _base_names(arrays)
    return [named[name] for name in names] if sorted(names) == sorted(w.name for w in weights) == sorted(named) else []


def _base_names(arrays: Arrays) -> list[str]:
    """Each array's own name, such as "kernel" for "dense/kernel:0"."""
    return [array.name.rpartition("/")[2].removesuffix(":0") for array in arrays]


def _permuted(weights: list[Variable], positions: list[int] | None) -> list[Variable]:
    return [weights[i] for i in positions] if positions and sorted(positions) == list(range(len(weights))) else []


def _match_group(layer: Layer, name: str, contents: Contents, pairs: Pairs) -> None:
    arrays = contents.layers[name]
    variables = _order_in_file(layer, name, contents)
    arrays = conversions.converted(layer, variables, arrays, contents.backend)
    if pairs.skip_mismatch and len(variables) == len(arrays):
        for variable, array in zip(variables, arrays, strict=True):
            pairs.add(f"weight {variable.path!r}", [variable], [array])
    else:
        pairs.add(f"layer {layer.name!r}", variables, arrays)


def _order_in_file(layer: Layer, name: str, contents: Contents) -> list[Variable]:
    """The weights in the order of a group's arrays, by the best evidence that there is."""
    arrays, recorded = contents.layers[name], _permuted(layer.weights, contents.positions.get(name))
    automatic = [part for part in layer._flatten_layers() if by_names.is_automatic(part)]
    if recorded:  # automatic names can add nothing to that
        attempts = [dict.fromkeys(automatic, "")]
    else:
        entry = _entry_named(name, contents) if hasattr(layer, "layers") else None
        aliases = by_names.aliases_from_config(layer, entry) if entry else by_names.aliases_from_numbers(layer, arrays)
        attempts = [{part: aliases[part] for part in automatic if part in aliases}, aliases]
    named = (by_names.weights_for(layer, arrays, aliases) for aliases in attempts)
    return next(filter(None, named), None) or recorded or _likely_order(layer, arrays)


def _entry_named(name: str, contents: Contents) -> Config | None:
    config = (contents.model_config or {}).get("config")
    entries = config.get("layers", ()) if isinstance(config, dict) else config if isinstance(config, list) else ()
    return next((e for e in entries if isinstance(e["config"], dict) and e["config"].get("name") == name), None)


def _likely_order(layer: Layer, arrays: Arrays) -> list[Variable]:
    """Guess the order in the file, which depends on what was frozen then: the same as now, nothing or everything."""
    declared = structure.declared_trainable(layer)
    orders = [file_order(layer), sorted(layer.weights, key=lambda weight: not declared[weight]), layer.weights]
    names = _base_names(arrays)
    shapes = conversions.stored_shapes(layer)

    def evidence(order: list[Variable]) -> tuple[bool, bool]:
        fitting = all(array.shape in shapes[weight] for weight, array in zip(order, arrays, strict=False))
        return fitting, [weight.name for weight in order] == names

    return max(orders, key=evidence)


def _match_paths(model: Layer, contents: Contents, pairs: Pairs) -> None:
    wanted = structure.own_weights_by_path(model)
    stored = {path: arrays for path, arrays in contents.layers.items() if _is_layer(path, arrays)}
    groups = _unwrapped(stored, wanted)
    everything = contents.layers | groups
    public = {path.replace("/_", "/"): path for path in everything}  # early Keras 3 had `_query_dense`
    places = _places(model, contents.names if groups is stored else {})
    used = set(wanted)
    for own_path, variables in wanted.items():
        if variables:
            path = places[own_path]
            pairs.reordered |= path != own_path
            used.add(found := path if path in everything else public.get(path, path))
            pairs.add(f"layer {variables[0].path.rpartition('/')[0]!r} ({path})", variables, everything.get(found, ()))
    if unused := sorted(groups.keys() - used):
        pairs.mismatch(f"the file has weights for {unused[:5]}, which the model lacks. `skip_mismatch` allows that.")


def _places(model: Layer, names: dict[str, str]) -> dict[str, str]:
    """Each layer's path in the file: its own, unless the file's names show that it changed places in a list."""
    layers = {path: part for path, part in structure.parts(model).items() if isinstance(part, Layer)}
    members = defaultdict(list)
    for path in filter(None, layers):
        members[path.rpartition("/")[0]].append(path)
    places = {"": ""}
    for parent, paths in members.items():  # parents come first
        owner = parent
        while owner not in places:
            owner = owner.rpartition("/")[0]
        own = [places[owner] + path.removeprefix(owner) for path in paths]
        known = [] if parent in layers else [names.get(path) for path in own]  # an attribute is a name itself
        places |= zip(paths, [own[i] for i in by_names.reordered([layers[p] for p in paths], known)], strict=True)
    return places


def _is_layer(path: str, arrays: Arrays) -> bool:
    """Whether these are weights of a layer in a model. An optimizer starts with its step count."""
    return bool(path.startswith("layers/") and arrays and (arrays[0].shape or arrays[0].dtype.kind == "f"))


def _unwrapped(groups: dict[str, Arrays], wanted: dict[str, list[Variable]]) -> dict[str, Arrays]:
    """If all the weights are inside one nested model that this model lacks, the file is of a wrapper."""
    first = next(iter(groups), "")
    wrapper = re.match(r"layers/[^/]+/(?=layers/)", first)
    if wrapper and wrapper[0][:-1] not in wanted and all(path.startswith(wrapper[0]) for path in groups):
        return {path.removeprefix(wrapper[0]): arrays for path, arrays in groups.items()}
    return groups
