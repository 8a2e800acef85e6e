"""Pairing a model's weights with the arrays of a file. Nothing is assigned until everything fits."""

import re
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.layers.layer import Layer
from mirrored.saving import structure
from mirrored.saving.contents import Arrays, Contents
from mirrored.variables import Variable


@dataclass
class Pairs:
    skip_mismatch: bool = False
    _pairs: deque[tuple[Variable, Any]] = field(default_factory=deque)

    def add(self, owner: str, variables: Sequence[Variable], arrays: Arrays) -> None:
        if fits(variables, arrays):
            self._pairs += zip(variables, arrays, strict=True)
        else:
            self.mismatch(f"{owner} needs arrays of shapes {_shapes(variables)}, but the file has {_shapes(arrays)}.")

    def mismatch(self, problem: str) -> None:
        if not self.skip_mismatch:
            raise ValueError(problem)
        warnings.warn(f"Skipped: {problem}", stacklevel=2)

    def assign(self, all_or_none: bool = True) -> None:
        """To undo a failure would take a second copy of the weights, so every array is first read for a trial."""
        for _, array in self._pairs if all_or_none else ():
            array.check()
        try:
            self._drain()
        except KeyboardInterrupt:
            if all_or_none:
                self._drain()
            raise

    def _drain(self) -> None:
        while self._pairs:
            variable, array = self._pairs[0]
            with np.errstate(all="ignore"):
                variable.storage.set(array.numpy().astype(dtypes.to_numpy(variable.dtype), copy=False))
            self._pairs.popleft()


def fits(variables: Sequence[Variable], arrays: Arrays) -> bool:
    return [variable.shape for variable in variables] == [array.shape for array in arrays]


def _shapes(items: Arrays) -> str:
    return str([item.shape for item in items[:12]]) + (f" and {len(items) - 12} more" if len(items) > 12 else "")


def file_order(layer: Layer) -> list[Variable]:
    return layer.trainable_weights + layer.non_trainable_weights


def own_file_order(model: Layer) -> list[Variable]:
    return sorted(model._own_weights(), key=lambda weight: not weight.trainable)


def match_weights(model: Any, contents: Contents, pairs: Pairs, by_name: bool = False) -> None:
    if contents.keyed:
        _match_paths(model, contents, pairs)
        return
    layers = [layer for layer in model.layers if layer.weights]
    names = [name for name, arrays in contents.layers.items() if arrays]
    if by_name:
        layers = [layer for layer in layers if layer.name in names]
        names = [layer.name for layer in layers]
        if not layers:
            raise ValueError("no layer with weights has the same name in the model and in the file.")
    elif len(names) == 1 < len(layers) and len(model.weights) == len(contents.layers[names[0]]):
        layers = [model]  # the file is of a wrapper around this model, such as Keras 2's `multi_gpu_model`
    elif len(layers) == 1 < len(names) and hasattr(layers[0], "layers") and not model._own_weights():
        match_weights(layers[0], contents, pairs)
        return
    if len(layers) != len(names):
        raise ValueError(
            f"the model has {len(layers)} layers with weights, but the file has {len(names)}. "
            "To load only some, pass `by_name=True` to `load_weights`."
        )
    for layer, name in zip(layers, names, strict=True):
        _match_group(layer, contents.layers[name], contents.positions.get(name), pairs)
    if model not in layers and not (by_name and not contents.own_weights):
        own, positions = model._own_weights(), contents.positions.get("")
        variables = _permuted(own, positions) or own_file_order(model)
        pairs.add(f"model {model.name!r}", variables, contents.own_weights)


def _permuted(weights: list[Variable], positions: list[int] | None) -> list[Variable]:
    return [weights[i] for i in positions] if positions and sorted(positions) == list(range(len(weights))) else []


def _match_group(layer: Layer, arrays: Arrays, positions: list[int] | None, pairs: Pairs) -> None:
    variables = _permuted(layer.weights, positions) or _likely_order(layer, arrays)
    if pairs.skip_mismatch and len(variables) == len(arrays):
        for variable, array in zip(variables, arrays, strict=True):
            pairs.add(f"weight {variable.path!r}", [variable], [array])
    else:
        pairs.add(f"layer {layer.name!r}", variables, arrays)


def _likely_order(layer: Layer, arrays: Arrays) -> list[Variable]:
    """Keras's order depends on what was frozen: what is frozen now, or else nothing, or everything."""
    current = file_order(layer)
    declared = {weight: made for part in layer._flatten_layers() for weight, made in part._declared.items()}
    orders = [current, sorted(layer.weights, key=lambda weight: not declared[weight]), layer.weights]
    names = [array.path.rpartition("/")[2].removesuffix(":0") for array in arrays]
    return max(orders, key=lambda order: (fits(order, arrays), [weight.name for weight in order] == names))


def _match_paths(model: Layer, contents: Contents, pairs: Pairs) -> None:
    wanted = structure.own_weights_by_path(model)
    groups = _unwrapped({path: arrays for path, arrays in contents.layers.items() if _is_layer(path, arrays)}, wanted)
    everything = contents.layers | groups
    public = {path.replace("/_", "/"): path for path in everything}  # early Keras 3 had `_query_dense`
    used = set(wanted)
    for path, variables in wanted.items():
        if variables:
            used.add(found := path if path in everything else public.get(path, path))
            pairs.add(f"layer {variables[0].path.rpartition('/')[0]!r} ({path})", variables, everything.get(found, ()))
    if unused := sorted(groups.keys() - used):
        pairs.mismatch(f"the file has weights for {unused[:5]}, which the model lacks. `skip_mismatch` allows that.")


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
