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
    """Shrinks each vector along `axis` whose norm is above `max_value`."""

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
    """Moves each norm along `axis` into the range, or a share `rate` of the way there."""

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
    """A constraint from its name, its config or itself. None stays None."""
    constraint = _catalog.get(identifier)
    if constraint is not None and not callable(constraint):
        raise ValueError(f"A constraint must be a name or a callable such as `MaxNorm(3)`, but got {identifier!r}.")
    return constraint


def serialize(constraint: Any) -> Any:
    return serialization.serialize(constraint)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    with serialization.custom_object_scope(custom_objects):
        return get(config)
