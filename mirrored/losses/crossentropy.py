"""Losses between classes and their predicted probabilities, or logits if `from_logits`."""

import warnings
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import one_hot_pair, paired, sparse_pair
from mirrored.losses.loss import LossFunctionWrapper, catalog


def smoothed(y_true: Tensor, amount: float, classes: int) -> Tensor:
    if not 0 <= amount <= 1:
        raise ValueError(f"`label_smoothing` must be between 0 and 1, but got {amount}.")
    return y_true * (1 - amount) + amount / classes if amount else y_true


@catalog.add("bce", "BCE")
def binary_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool = False, label_smoothing: float = 0.0, axis: int = -1
) -> Tensor:
    """-mean(y_true * log(y_pred) + (1 - y_true) * log(1 - y_pred)), along `axis`."""
    y_true, y_pred = paired("binary_crossentropy", y_true, y_pred)
    if y_true.shape != y_pred.shape:
        raise ValueError(
            f"binary_crossentropy needs a target for each prediction, shape {y_pred.shape}, but got "
            f"{y_true.shape}. End the model with one unit, or use 'sparse_categorical_crossentropy'."
        )
    values = ops.binary_crossentropy(smoothed(y_true, label_smoothing, 2), y_pred, from_logits)
    return ops.mean(values, axis=axis) if values.ndim else values


@catalog.add()
def categorical_crossentropy(
    y_true: Any, y_pred: Any, from_logits: bool = False, label_smoothing: float = 0.0, axis: int = -1
) -> Tensor:
    """-sum(y_true * log(y_pred)) along `axis`, for one-hot targets."""
    y_true, y_pred = one_hot_pair("crossentropy", y_true, y_pred)
    classes = y_pred.shape[axis]
    if classes == 1:
        warnings.warn(
            "categorical_crossentropy over a single class is always 0. Use 'binary_crossentropy'.",
            stacklevel=2,
        )
    return ops.categorical_crossentropy(smoothed(y_true, label_smoothing, classes), y_pred, from_logits, axis)


@catalog.add()
def sparse_categorical_crossentropy(
    y_true: Any,
    y_pred: Any,
    from_logits: bool = False,
    ignore_class: int | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log(y_pred[y_true]) along `axis`, for class numbers. Those equal to `ignore_class` count as masked."""
    labels, y_pred = sparse_pair("crossentropy", y_true, y_pred, axis)
    counted = None if ignore_class is None else labels != ignore_class
    if counted is not None:
        labels = ops.where(counted, labels, 0)
    values = ops.sparse_categorical_crossentropy(labels, y_pred, from_logits, axis)
    if label_smoothing:
        spread = smoothed(ops.zeros_like(y_pred), label_smoothing, y_pred.shape[axis])
        values = values * (1 - label_smoothing) + ops.categorical_crossentropy(spread, y_pred, from_logits, axis)
    if counted is not None:
        values = ops.where(counted, values, 0)
        values.mask = counted
    return values


@catalog.add()
class BinaryCrossentropy(LossFunctionWrapper):
    """The cross-entropy for targets of 0 or 1, with the same shape as the predictions.

    Predictions are probabilities, or logits with `from_logits`. `label_smoothing` moves the targets that fraction of
    the way to 0.5. Each sample's loss is the mean along `axis`.
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "binary_crossentropy",
        dtype: Any = None,
    ) -> None:
        options = {"from_logits": from_logits, "label_smoothing": label_smoothing, "axis": axis}
        super().__init__(binary_crossentropy, reduction, name, dtype, **options)


@catalog.add()
class CategoricalCrossentropy(LossFunctionWrapper):
    """The cross-entropy for one-hot targets, with the classes along `axis`.

    Predictions are probabilities, or logits with `from_logits`. `label_smoothing` moves the targets that fraction of
    the way to the uniform distribution.
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        options = {"from_logits": from_logits, "label_smoothing": label_smoothing, "axis": axis}
        super().__init__(categorical_crossentropy, reduction, name, dtype, **options)


@catalog.add()
class SparseCategoricalCrossentropy(LossFunctionWrapper):
    """The cross-entropy for integer labels: `(batch, ...)` targets and `(batch, ..., classes)` predictions.

    Labels equal to `ignore_class` count as masked. The other options are those of `CategoricalCrossentropy`.
    """

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: int | None = None,
        reduction: str | None = "sum_over_batch_size",
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
    ) -> None:
        options = {"from_logits": from_logits, "ignore_class": ignore_class, "axis": axis}
        super().__init__(
            sparse_categorical_crossentropy,
            reduction,
            name,
            dtype,
            label_smoothing=label_smoothing,
            **options,
        )
