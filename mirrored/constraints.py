"""Projections that the optimizer applies to a weight after each update."""

from collections.abc import Mapping
from typing import Any

from mirrored import config, ops, serialization
from mirrored.graph.reductions import Axes
from mirrored.graph.tensor import Tensor

__all__ = [
    "Constraint", "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm", "deserialize", "get", "max_norm",
    "min_max_norm", "non_neg", "serialize", "unit_norm",
]  # fmt: skip

_catalog: serialization.Catalog[Any] = serialization.Catalog("constraint")


def _resized(w: Any, norms: Tensor, wanted: Any) -> Tensor:
    return ops.multiply(w, wanted / (config.epsilon() + norms))


class Constraint(serialization.Configurable):
    """Subclass this and define `__call__(self, w)`, which gives the weight's new value."""

    def __call__(self, w: Any) -> Any:
        return w


class NonNeg(Constraint):
    """Sets negative values to zero."""

    def __call__(self, w: Any) -> Tensor:
        return ops.relu(w)


class MaxNorm(Constraint):
    """Scales down each vector along `axis` whose Euclidean norm exceeds `max_value`.

    For a `Dense` kernel, the default `axis=0` limits each unit's incoming weights. For `Conv2D`, use `[0, 1, 2]`.
    """

    def __init__(self, max_value: float = 2, axis: Axes = 0) -> None:
        self.max_value, self.axis = max_value, axis

    def __call__(self, w: Any) -> Tensor:
        norms = ops.norm(w, axis=self.axis, keepdims=True)
        return _resized(w, norms, ops.minimum(norms, self.max_value))


class UnitNorm(Constraint):
    """Gives each vector along `axis` a norm of one."""

    def __init__(self, axis: Axes = 0) -> None:
        self.axis = axis

    def __call__(self, w: Any) -> Tensor:
        return _resized(w, ops.norm(w, axis=self.axis, keepdims=True), 1)


class MinMaxNorm(Constraint):
    """Rescales each vector along `axis` so that its norm lies between `min_value` and `max_value`.

    With a `rate` below 1, each update moves the norm only that fraction of the way.
    """

    def __init__(self, min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Axes = 0) -> None:
        self.min_value, self.max_value, self.rate, self.axis = min_value, max_value, rate, axis

    def __call__(self, w: Any) -> Tensor:
        norms = ops.norm(w, axis=self.axis, keepdims=True)
        inside = ops.clip(norms, self.min_value, self.max_value)
        return _resized(w, norms, self.rate * inside + (1 - self.rate) * norms)


non_neg = _catalog.add("non_neg")(NonNeg)
max_norm = _catalog.add("max_norm")(MaxNorm)
unit_norm = _catalog.add("unit_norm")(UnitNorm)
min_max_norm = _catalog.add("min_max_norm")(MinMaxNorm)


def get(identifier: Any) -> Any:
    """Look up a constraint by name or config. A callable or None is returned as it is."""
    constraint = _catalog.get(identifier)
    if constraint is not None and not callable(constraint):
        raise ValueError(f"A constraint must be a name or a callable such as `MaxNorm(3)`, but got {identifier!r}.")
    return constraint


def serialize(constraint: Any) -> Any:
    """A constraint's class name and config, ready for JSON."""
    return serialization.serialize(constraint)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The inverse of `serialize`. `custom_objects` maps names to your own classes and functions."""
    with serialization.custom_object_scope(custom_objects):
        return get(config)
