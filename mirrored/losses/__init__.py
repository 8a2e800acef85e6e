"""Losses, as classes, which weigh and reduce, and as functions, which give a value for each sample."""

from collections.abc import Mapping
from typing import Any

from mirrored.losses.crossentropy import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    SparseCategoricalCrossentropy,
    binary_crossentropy,
    categorical_crossentropy,
    sparse_categorical_crossentropy,
)
from mirrored.losses.loss import Loss, catalog
from mirrored.losses.regression import (
    MeanAbsoluteError,
    MeanSquaredError,
    mean_absolute_error,
    mean_squared_error,
)
from mirrored.serialization import custom_object_scope, serialize

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
    "binary_crossentropy",
    "categorical_crossentropy",
    "deserialize",
    "get",
    "mean_absolute_error",
    "mean_squared_error",
    "serialize",
    "sparse_categorical_crossentropy",
]


def get(identifier: Any) -> Any:
    """A loss or a loss function, from itself, its name or its config."""
    loss = catalog.get(identifier)
    if loss is not None and not callable(loss):
        raise ValueError(f"A loss must be a name, a function or a `Loss`, but got {identifier!r}.")
    return loss


def deserialize(name: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    with custom_object_scope(custom_objects):
        return get(name)
