"""Metrics: values that accumulate over an epoch, on the device."""

from collections.abc import Mapping
from typing import Any

from mirrored.losses import (
    binary_crossentropy,
    categorical_crossentropy,
    mean_absolute_error,
    mean_squared_error,
    sparse_categorical_crossentropy,
)
from mirrored.metrics.accuracy import (
    Accuracy,
    BinaryAccuracy,
    CategoricalAccuracy,
    SparseCategoricalAccuracy,
    binary_accuracy,
    categorical_accuracy,
    sparse_categorical_accuracy,
)
from mirrored.metrics.errors import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    MeanAbsoluteError,
    MeanSquaredError,
    SparseCategoricalCrossentropy,
)
from mirrored.metrics.metric import Mean, MeanMetricWrapper, Metric, Sum, catalog
from mirrored.serialization import custom_object_scope, serialize

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossentropy",
    "CategoricalAccuracy",
    "CategoricalCrossentropy",
    "Mean",
    "MeanAbsoluteError",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "Metric",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossentropy",
    "Sum",
    "binary_accuracy",
    "binary_crossentropy",
    "categorical_accuracy",
    "categorical_crossentropy",
    "deserialize",
    "get",
    "mean_absolute_error",
    "mean_squared_error",
    "serialize",
    "sparse_categorical_accuracy",
    "sparse_categorical_crossentropy",
]


def get(identifier: Any) -> Any:
    """A metric or a metric function, from itself, its name or its config."""
    metric = catalog.get(identifier)
    if metric is not None and not callable(metric):
        raise ValueError(f"A metric must be a name, a function or a `Metric`, but got {identifier!r}.")
    return metric() if isinstance(metric, type) else metric  # a config may name the function of a built-in


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    with custom_object_scope(custom_objects):
        return get(config)
