"""An optimizer's state as Keras saved it, brought into the order of our optimizer's variables."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirrored.graph.tensor import Array, Shape
from mirrored.optimizers import Adam, Nadam, Optimizer
from mirrored.saving import conversions, optimizer_states, structure
from mirrored.saving.contents import Arrays, OptimizerState
from mirrored.saving.keras2 import Origin
from mirrored.variables import Variable

# Numbers that follow from the step count, or that start afresh without harm.
_DERIVED = re.compile(r"(m_schedule|momentum_cache|current_loss_scale|good_steps)(_\d+)*(:0)?")
_SLOT_SUFFIX = re.compile(
    r"_(momentum|velocity(_hat)?|average(_gradient)?|(gradient_)?accumulator|accumulated_(grad|delta_var)|norm)(_\d+)?$"
)


@dataclass(frozen=True)
class _Known:
    """A value that the file lacks, with the interface of a file's array."""

    value: Array

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def numpy(self) -> Array:
        return self.value

    def check(self) -> None:
        pass


def arranged(
    model: Any, optimizer: Optimizer, state: OptimizerState, sources: dict[Variable, Any], origin: Origin
) -> OptimizerState:
    """Reorder a saved state for our optimizer, or return it unchanged if its layout is unknown.

    `sources` has the file's array for each weight.
    """
    positions = {weight: position for position, weight in enumerate(model.weights)}
    sources = {weight: array for weight, array in sources.items() if weight in positions}
    if not origin.is_keras_2:  # the layout is ours, but only the names tell which weights it is for
        named = _by_name(state.variables, sources)
        is_whole = named and sum(map(len, named.values())) >= sum(bool(a.shape) for a in state.variables)
        return replace(state, covers=[positions[weight] for weight in named]) if is_whole else state
    count, arrays = _split_count([a for a in state.variables if not _DERIVED.fullmatch(a.name.rpartition("/")[2])])
    slots = _by_name(arrays, sources)
    if sum(map(len, slots.values())) != len(arrays):
        slots = _by_position(model, optimizer, arrays, sources, origin)
    if arrays and not slots:
        return state
    covers = [positions[weight] for weight in slots] or None
    optimizer_states.prepare(model, optimizer, OptimizerState((), covers=covers or []))
    values = _in_our_order(optimizer, count, slots, sources)
    return state if values is None else OptimizerState(values, covers=covers)


def _split_count(arrays: Arrays) -> tuple[Any, Arrays]:
    """Separate the step count from the slots. Before 2.3, RMSprop, Adagrad and Adadelta saved none, so it is 0."""
    if arrays and not arrays[0].shape and (arrays[0].dtype.kind in "iu" or not re.search("Variable", arrays[0].name)):
        return arrays[0], arrays[1:]
    return _Known(np.array(0)), arrays


def _by_name(arrays: Arrays, sources: dict[Variable, Any]) -> dict[Variable, list[Any]]:
    """Each weight's slots, with names like "Adam/dense/kernel/m:0" or "adam/dense_kernel_momentum"."""
    names = {weight: _flat(array.name) for weight, array in sources.items() if not array.name.isdigit()}
    counts = Counter(names.values())
    weights = {name: weight for weight, name in names.items() if counts[name] == 1}
    slots = defaultdict(list)
    for array in arrays:
        stems = _flat(array.name), _flat(array.name.rpartition("/")[0]), _SLOT_SUFFIX.sub("", _flat(array.name))
        endings = [stem[match.end() :] for stem in stems for match in re.finditer("^|_", stem[:1000])]
        if known := [ending for ending in endings if ending in weights]:
            weight = weights[max(known, key=len)]
            slots[weight].append(array)
    return slots


def _flat(name: str) -> str:
    return name.removesuffix(":0").replace("/", "_")


def _by_position(
    model: Any, optimizer: Optimizer, arrays: Arrays, sources: dict[Variable, Any], origin: Origin
) -> dict[Variable, list[Any]]:
    """Match slots by position. They are grouped by kind, with one of each kind for every weight that was trainable."""
    if origin.version >= (2, 11) and all(array.name.isdigit() for array in arrays):
        return _as_we_make_them(optimizer, model.trainable_weights, arrays)
    declared = structure.declared_trainable(model)
    unfrozen = [weight for weight in model.weights if declared[weight]]
    for weights in filter(None, [model.trainable_weights, unfrozen]):  # layers may have been frozen since
        if origin.standalone_before(2, 0, 6):  # it sorted the weights by their names
            weights = sorted(weights, key=lambda weight: sources[weight].name)
        slots = {weight: _without_placeholder(optimizer, arrays[i :: len(weights)]) for i, weight in enumerate(weights)}
        shapes = ({conversions.slot_like(sources[w], a).shape for a in own} == {w.shape} for w, own in slots.items())
        if len(arrays) % len(weights) == 0 and all(shapes):
            return slots
    return {}


def _without_placeholder(optimizer: Optimizer, slots: Arrays) -> list[Any]:
    """Adam used to keep one unused number in place of what `amsgrad` needs."""
    is_padded = isinstance(optimizer, Adam) and not optimizer.amsgrad and len(slots) == 3 and slots[2].shape == (1,)
    return list(slots[:2] if is_padded else slots)


def _as_we_make_them(optimizer: Optimizer, weights: list[Variable], arrays: Arrays) -> dict[Variable, list[Any]]:
    """The slots in a `.keras` or `.weights.h5` file, which has only the optimizers that came with 2.11."""
    if not optimizer.built:
        optimizer.build(weights)
        optimizer.built = True
    owners = [owner for owner in optimizer._slots.owners() if owner is not None] or weights
    slots = defaultdict(list)
    for owner, array in zip(owners, arrays, strict=True) if len(owners) == len(arrays) else ():
        slots[owner].append(array)
    return slots


def _in_our_order(
    optimizer: Optimizer, count: Any, slots: dict[Variable, list[Any]], sources: dict[Variable, Any]
) -> list[Any] | None:
    """A value for each of the optimizer's variables. Keras 2 saves no learning rate, so that stays as it is."""
    owners, rate = optimizer._slots.owners(), optimizer._learning_rate
    values = [count, *([_Known(rate.numpy())] if isinstance(rate, Variable) else [])]
    if not owners:  # SGD had momenta even with no momentum
        return values
    if Counter(owner for owner in owners if owner is not None) != {weight: len(own) for weight, own in slots.items()}:
        return None
    remaining = {weight: iter(own) for weight, own in slots.items()}
    for owner, variable in zip(owners, optimizer._slots.variables, strict=True):
        if owner is not None:
            values.append(conversions.slot_like(sources.get(owner), next(remaining[owner])))
        elif isinstance(optimizer, Nadam):
            values.append(_Known(optimizer._product_after(int(count.numpy()))))
        else:
            values.append(_Known(variable.numpy()))
    return values
