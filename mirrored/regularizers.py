"""Penalties on weights or activations, which are added to the loss. They are never in half precision."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from mirrored import ops, serialization
from mirrored.graph.tensor import Tensor

__all__ = [
    "L1", "L1L2", "L2", "OrthogonalRegularizer", "Regularizer", "deserialize", "get", "l1", "l1_l2", "l2",
    "orthogonal_regularizer", "serialize",
]  # fmt: skip

catalog: serialization.Catalog[Any] = serialization.Catalog("regularizer")


def _wide(x: Any) -> Tensor:
    return ops.cast(x, "float64" if ops.dtype(x) == "float64" else "float32")


def _factor(name: str, value: Any, default: float) -> float:
    value = default if value is None else value
    if not isinstance(value, Real) or not math.isfinite(value) or value < 0:
        raise ValueError(f"{name} must be a finite number of 0 or more, but got {value!r}.")
    return float(value)


class Regularizer(serialization.Configurable):
    """Base class of regularizers. Subclass it and define `__call__(self, x)`, which returns a scalar penalty."""

    def __call__(self, x: Any) -> Any:
        return 0.0


class L1(Regularizer):
    """l1 * sum(|x|)"""

    def __init__(self, l1: float = 0.01) -> None:
        self.l1 = _factor("l1", l1, 0.01)

    def __call__(self, x: Any) -> Tensor:
        return self.l1 * ops.sum(ops.abs(_wide(x)))


class L2(Regularizer):
    """l2 * sum(x ** 2), with no factor of a half."""

    def __init__(self, l2: float = 0.01) -> None:
        self.l2 = _factor("l2", l2, 0.01)

    def __call__(self, x: Any) -> Tensor:
        return self.l2 * ops.sum(ops.square(_wide(x)))


class L1L2(Regularizer):
    """The sum of `L1` and `L2`."""

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1, self.l2 = _factor("l1", l1, 0.0), _factor("l2", l2, 0.0)

    def __call__(self, x: Any) -> Tensor:
        x = _wide(x)
        return ops.sum(self.l1 * ops.abs(x) + self.l2 * ops.square(x))


class OrthogonalRegularizer(Regularizer):
    """`factor` times the mean absolute cosine between two different rows, or columns, of a matrix."""

    def __init__(self, factor: float = 0.01, mode: str = "rows") -> None:
        if mode not in ("rows", "columns"):
            raise ValueError(f"mode must be 'rows' or 'columns', but got {mode!r}.")
        self.factor, self.mode = _factor("factor", factor, 0.01), mode

    def __call__(self, x: Any) -> Tensor:
        if ops.ndim(x) != 2:
            raise ValueError(f"OrthogonalRegularizer needs a matrix, but got shape {ops.shape(x)}.")
        vectors = ops.normalize(_wide(x) if self.mode == "rows" else ops.transpose(_wide(x)))
        cosines, count = ops.einsum("ik,jk->ij", vectors, vectors), len(vectors)
        return self.factor * ops.sum(ops.abs(ops.triu(cosines, 1))) / max(math.comb(count, 2), 1)


l1 = catalog.add("l1")(L1)
l2 = catalog.add("l2")(L2)
l1_l2 = catalog.add("l1_l2")(L1L2)
orthogonal_regularizer = catalog.add("orthogonal_regularizer")(OrthogonalRegularizer)


def get(identifier: Any) -> Any:
    """Look up a regularizer by name or config. A callable or None is returned as it is."""
    regularizer = catalog.get(identifier)
    if regularizer is not None and not callable(regularizer):
        raise ValueError(f"A regularizer must be a name or a callable such as `L2(0.01)`, but got {identifier!r}.")
    return regularizer


def serialize(regularizer: Any) -> Any:
    """A regularizer's class name and config, ready for JSON."""
    return serialization.serialize(regularizer)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The inverse of `serialize`. `custom_objects` maps names to your own classes and functions."""
    with serialization.custom_object_scope(custom_objects):
        return get(config)
