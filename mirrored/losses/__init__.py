"""Losses. The functions return a value for each sample; the classes also apply sample weights and a reduction.

`Loss` describes the `reduction`, `name` and `dtype` that all the classes take.
"""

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
from mirrored.losses.hinges import CategoricalHinge, Hinge, SquaredHinge, categorical_hinge, hinge, squared_hinge
from mirrored.losses.imbalance import (
    BinaryFocalCrossentropy,
    CategoricalFocalCrossentropy,
    Dice,
    Tversky,
    binary_focal_crossentropy,
    categorical_focal_crossentropy,
    dice,
    tversky,
)
from mirrored.losses.loss import Loss, catalog
from mirrored.losses.regression import (
    CosineSimilarity,
    Huber,
    KLDivergence,
    LogCosh,
    MeanAbsoluteError,
    MeanAbsolutePercentageError,
    MeanSquaredError,
    MeanSquaredLogarithmicError,
    Poisson,
    cosine_similarity,
    huber,
    kl_divergence,
    log_cosh,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_error,
    mean_squared_logarithmic_error,
    poisson,
)
from mirrored.omitted import KERAS_BACKEND, explain_omitted
from mirrored.serialization import custom_object_scope, serialize

__all__ = [
    "BinaryCrossentropy",
    "BinaryFocalCrossentropy",
    "CategoricalCrossentropy",
    "CategoricalFocalCrossentropy",
    "CategoricalHinge",
    "CosineSimilarity",
    "Dice",
    "Hinge",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "Loss",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Poisson",
    "SparseCategoricalCrossentropy",
    "SquaredHinge",
    "Tversky",
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
    "categorical_hinge",
    "cosine_similarity",
    "deserialize",
    "dice",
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
    "sparse_categorical_crossentropy",
    "squared_hinge",
    "tversky",
]


def get(identifier: Any) -> Any:
    """Look up a loss by name or config. A callable or None is returned as it is."""
    loss = catalog.get(identifier)
    if loss is not None and not callable(loss):
        raise ValueError(f"A loss must be a name, a function or a `Loss`, but got {identifier!r}.")
    return loss


def deserialize(name: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The loss that a name or config describes. `custom_objects` maps names to your own classes and functions."""
    with custom_object_scope(custom_objects):
        return get(name)


__getattr__ = explain_omitted(
    __name__,
    {
        "CTC ctc": KERAS_BACKEND,
        "Circle circle CategoricalGeneralizedCrossEntropy categorical_generalized_cross_entropy": (
            f"{KERAS_BACKEND} Or write it as a function of (y_true, y_pred) in `ops`."
        ),
        "SparseCategoricalFocalCrossentropy sparse_categorical_focal_crossentropy": (
            f"{KERAS_BACKEND} Or use CategoricalFocalCrossentropy, with one-hot targets."
        ),
        "(?i)mse|mae|mape|msle|kld": "Pass that name as a string, or use the full one, as in `mean_squared_error`.",
        "Reduction": 'Pass a string: "sum_over_batch_size", "sum" or "none".',
    },
)
