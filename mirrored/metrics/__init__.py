"""Metrics: values that accumulate over an epoch, on the device."""

from collections.abc import Mapping
from typing import Any

from mirrored.losses import (
    binary_crossentropy,
    binary_focal_crossentropy,
    categorical_crossentropy,
    categorical_focal_crossentropy,
    categorical_hinge,
    hinge,
    huber,
    kl_divergence,
    log_cosh,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_error,
    mean_squared_logarithmic_error,
    poisson,
    sparse_categorical_crossentropy,
    squared_hinge,
)
from mirrored.metrics.accuracy import (
    Accuracy,
    BinaryAccuracy,
    CategoricalAccuracy,
    SparseCategoricalAccuracy,
    SparseTopKCategoricalAccuracy,
    TopKCategoricalAccuracy,
    binary_accuracy,
    categorical_accuracy,
    sparse_categorical_accuracy,
    sparse_top_k_categorical_accuracy,
    top_k_categorical_accuracy,
)
from mirrored.metrics.auc import AUC
from mirrored.metrics.confusion import FalseNegatives, FalsePositives, Precision, Recall, TrueNegatives, TruePositives
from mirrored.metrics.errors import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    CategoricalHinge,
    Hinge,
    KLDivergence,
    LogCoshError,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Poisson,
    SparseCategoricalCrossentropy,
    SquaredHinge,
)
from mirrored.metrics.metric import Mean, MeanMetricWrapper, Metric, Sum, catalog
from mirrored.metrics.overlap import BinaryIoU, F1Score, FBetaScore, IoU, MeanIoU, OneHotIoU, OneHotMeanIoU
from mirrored.metrics.regression import CosineSimilarity, R2Score, RootMeanSquaredError
from mirrored.omitted import KERAS_BACKEND, explain_omitted
from mirrored.serialization import custom_object_scope, serialize

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossentropy",
    "BinaryIoU",
    "CategoricalAccuracy",
    "CategoricalCrossentropy",
    "CategoricalHinge",
    "CosineSimilarity",
    "F1Score",
    "FBetaScore",
    "FalseNegatives",
    "FalsePositives",
    "Hinge",
    "IoU",
    "KLDivergence",
    "LogCoshError",
    "Mean",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanIoU",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Metric",
    "OneHotIoU",
    "OneHotMeanIoU",
    "Poisson",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossentropy",
    "SparseTopKCategoricalAccuracy",
    "SquaredHinge",
    "Sum",
    "TopKCategoricalAccuracy",
    "TrueNegatives",
    "TruePositives",
    "binary_accuracy",
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_accuracy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
    "categorical_hinge",
    "deserialize",
    "get",
    "hinge",
    "huber",
    "kl_divergence",
    "log_cosh",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "poisson",
    "serialize",
    "sparse_categorical_accuracy",
    "sparse_categorical_crossentropy",
    "sparse_top_k_categorical_accuracy",
    "squared_hinge",
    "top_k_categorical_accuracy",
]


def get(identifier: Any) -> Any:
    """Look up a metric by name or config. A metric, a function or None is returned as it is."""
    metric = catalog.get(identifier)
    if metric is not None and not callable(metric):
        raise ValueError(f"A metric must be a name, a function or a `Metric`, but got {identifier!r}.")
    return metric() if isinstance(metric, type) else metric  # a config may name the function of a built-in


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The metric that a name or config describes. `custom_objects` maps names to your own classes and functions."""
    with custom_object_scope(custom_objects):
        return get(config)


__getattr__ = explain_omitted(
    __name__,
    {
        "PrecisionAtRecall RecallAtPrecision": (
            f"{KERAS_BACKEND} Or give Precision and Recall a list of `thresholds`, and pick from their results."
        ),
        "SensitivityAtSpecificity SpecificityAtSensitivity": (
            f"{KERAS_BACKEND} Or give Recall, TrueNegatives and FalsePositives a list of `thresholds`."
        ),
        "PearsonCorrelation pearson_correlation ConcordanceCorrelation concordance_correlation": (
            f"{KERAS_BACKEND} Or pass a function of (y_true, y_pred) written in `ops`."
        ),
    },
)
