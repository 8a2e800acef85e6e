"""Finding the weights and sub-layers that a layer holds, in Keras's order."""

import itertools
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import numpy as np

from mirrored import tree
from mirrored.graph.tensor import Array
from mirrored.layers.reads import Observed
from mirrored.runtime.storage import exclusive
from mirrored.serialization import Configurable
from mirrored.variables import NonRevertibleVariable, Variable

T = TypeVar("T")

clock = itertools.count()
_newest = 0  # when the latest layer was made, which may since have replaced an item of a large container
_BOOKKEEPING = frozenset({"_arguments", "_assigned_at", "_declared", "_nodes"})


class Tracker(Observed, Configurable):
    """Finds a layer's weights and sub-layers. Attributes are searched on demand, so lists may change freely."""

    name: str
    _trainable = True
    _created_at: int
    _assigned_at: dict[str, int]
    _declared: dict[Variable, bool]  # own weights, and whether each was made trainable
    _finder: tree.Finder

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls, *args, **kwargs)
        global _newest
        _newest = next(clock)
        vars(instance).update(_created_at=_newest, _assigned_at={}, _declared={}, _finder=tree.Finder())
        return instance

    def __setattr__(self, name: str, value: Any) -> None:
        self._assigned_at[name] = next(clock)
        super().__setattr__(name, value)

    def _attributes(self, cls: type[T]) -> list[T]:
        """The instances of `cls` in its attributes, in the order of assignment, or of creation if that is later."""
        attributes = vars(self).copy()
        for name in _BOOKKEEPING:
            attributes.pop(name, None)
        if len(found := attributes["_finder"].find(attributes, cls, _newest)) < 2:
            return [item for _, item in found]
        assigned_at = self._assigned_at
        arrivals = [
            (max(assigned_at.get(name, 0), item._created_at if isinstance(item, Tracker) else 0), item)
            for name, item in found
        ]
        return list({id(item): item for _, item in sorted(arrivals, key=lambda pair: pair[0])}.values())

    def _sublayers(self) -> list[Any]:
        return self._attributes(Tracker)

    def _flatten_layers(self) -> list[Any]:
        """Itself and all nested layers, once each, parents first."""
        found: dict[int, Tracker] = {}
        pending: list[Tracker] = [self]
        while pending:
            layer = pending.pop()
            if id(layer) not in found:
                found[id(layer)] = layer
                pending += reversed(layer._sublayers())
        return list(found.values())

    def _flatten_attributes(self, cls: type[T]) -> list[T]:
        """The instances of `cls` that it or nested layers hold, once each."""
        return list({id(x): x for layer in self._flatten_layers() for x in layer._attributes(cls)}.values())

    def _own_weights(self) -> list[Variable]:
        """Its own weights. Those created as trainable come first, even if they are frozen now."""
        declared = self._declared
        for variable in self._attributes(Variable):
            if variable not in declared and not isinstance(variable, NonRevertibleVariable):
                declared[variable] = variable.trainable
        return sorted(declared, key=lambda variable: not declared[variable])

    @property
    def trainable(self) -> bool:
        """Whether training updates its weights. Setting it freezes or unfreezes every nested layer too."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self._flatten_layers():
            layer._trainable = bool(value)
            for variable in layer._own_weights():
                if layer._declared[variable]:
                    variable.trainable = bool(value)

    @property
    def weights(self) -> list[Variable]:
        """Its own weights, then those of each sub-layer. A shared one is listed once."""
        return list(dict.fromkeys(w for layer in self._flatten_layers() for w in layer._own_weights()))

    @property
    def trainable_weights(self) -> list[Variable]:
        """The `weights` that the optimizer updates."""
        return [w for w in self.weights if w.trainable] if self.trainable else []

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """The `weights` that the optimizer leaves alone: frozen ones, and state such as moving statistics."""
        return [w for w in self.weights if not (w.trainable and self.trainable)]

    @property
    def variables(self) -> list[Variable]:
        """The same as `weights`."""
        return self.weights

    @property
    def trainable_variables(self) -> list[Variable]:
        """The same as `trainable_weights`."""
        return self.trainable_weights

    @property
    def non_trainable_variables(self) -> list[Variable]:
        """The same as `non_trainable_weights`."""
        return self.non_trainable_weights

    def get_weights(self) -> list[Array]:
        """Copies of the `weights`, as NumPy arrays. While another thread trains, all are from the same step."""
        weights = self.weights
        with exclusive(weight.storage for weight in weights):
            return [weight.numpy() for weight in weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """The inverse of `get_weights`. If any array does not fit, no weight changes."""
        variables, arrays = self.weights, [np.asarray(weight) for weight in weights]
        if len(arrays) != len(variables):
            hint = "" if variables else " Build it first, by calling it or its `build`."
            raise ValueError(f"Layer {self.name!r} has {len(variables)} weights, but got {len(arrays)} arrays.{hint}")
        for variable, array in zip(variables, arrays, strict=True):
            if array.shape != variable.shape or not np.can_cast(array.dtype, np.float64):
                raise ValueError(
                    f"Weight {variable.path!r} of layer {self.name!r} needs real numbers of shape "
                    f"{variable.shape}, but got {array.dtype.name} of shape {array.shape}."
                )
        with exclusive(variable.storage for variable in variables):
            for variable, array in zip(variables, arrays, strict=True):
                variable.assign(array)
