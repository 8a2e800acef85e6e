"""Losses for rare classes: the focal cross-entropies, and the overlap of regions."""

from typing import Any

import numpy as np

from mirrored import config, ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import as_float, one_hot_pair, paired
from mirrored.losses.crossentropy import smoothed
from mirrored.losses.loss import LossFunctionWrapper, catalog


def _focused(values: Tensor, right: Tensor, gamma: float) -> Tensor:
    """Apply the focal factor (1 - p)^gamma, where p is `right`. The lower bound keeps the gradient finite."""
    return values * ops.maximum(1 - right, 1e-30) ** gamma


@catalog.add()
def binary_focal_crossentropy(
    y_true: Any,
    y_pred: Any,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """`BinaryFocalCrossentropy` for each sample."""
    y_true, y_pred = paired("binary_focal_crossentropy", y_true, y_pred)
    y_true = smoothed(y_true, label_smoothing, 2)
    p = ops.sigmoid(y_pred) if from_logits else y_pred
    values = _focused(ops.binary_crossentropy(y_true, y_pred, from_logits), y_true * p + (1 - y_true) * (1 - p), gamma)
    if apply_class_balancing:
        values *= y_true * alpha + (1 - y_true) * (1 - alpha)
    return ops.mean(values, axis=axis) if values.ndim else values


@catalog.add()
def categorical_focal_crossentropy(
    y_true: Any,
    y_pred: Any,
    alpha: Any = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """`CategoricalFocalCrossentropy` for each sample."""
    y_true, y_pred = one_hot_pair("crossentropy", y_true, y_pred)
    p = ops.softmax(y_pred, axis=axis) if from_logits else y_pred / ops.sum(y_pred, axis=axis, keepdims=True)
    p = ops.clip(p, config.epsilon(), 1 - config.epsilon())
    weights = smoothed(y_true, label_smoothing, p.shape[axis]) * as_float(np.asarray(alpha))
    return -ops.sum(_focused(weights * ops.log(p), p, gamma), axis=axis)


@catalog.add()
def dice(y_true: Any, y_pred: Any, axis: Any = None) -> Tensor:
    """`Dice` before its reduction: one number, unless `axis` is given."""
    y_true, y_pred = paired("dice", y_true, y_pred)
    return 1 - 2 * ops.sum(y_true * y_pred, axis=axis) / (ops.sum(y_true + y_pred, axis=axis) + config.epsilon())


@catalog.add()
def tversky(y_true: Any, y_pred: Any, alpha: float = 0.5, beta: float = 0.5, axis: Any = None) -> Tensor:
    """`Tversky` before its reduction: one number, unless `axis` is given."""
    y_true, y_pred = paired("tversky", y_true, y_pred)
    shared = ops.sum(y_true * y_pred, axis=axis)
    mistakes = ops.sum(alpha * (1 - y_true) * y_pred + beta * y_true * (1 - y_pred), axis=axis)
    return 1 - shared / (shared + mistakes + config.epsilon())


@catalog.add()
class BinaryFocalCrossentropy(LossFunctionWrapper):
    """Cross-entropy times (1 - p)^gamma, where p is the probability given to the right answer.

    With `apply_class_balancing`, class 1 weighs `alpha` and class 0 weighs 1 - `alpha`.
    """

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "binary_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            binary_focal_crossentropy,
            reduction,
            name,
            dtype,
            apply_class_balancing=apply_class_balancing,
            alpha=alpha,
            gamma=gamma,
            from_logits=from_logits,
            label_smoothing=label_smoothing,
            axis=axis,
        )


@catalog.add()
class CategoricalFocalCrossentropy(LossFunctionWrapper):
    """-sum(alpha * (1 - p)^gamma * y_true * log(p)), for one-hot targets. `alpha` may list one number a class."""

    def __init__(
        self,
        alpha: Any = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "categorical_focal_crossentropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(
            categorical_focal_crossentropy,
            reduction,
            name,
            dtype,
            alpha=alpha,
            gamma=gamma,
            from_logits=from_logits,
            label_smoothing=label_smoothing,
            axis=axis,
        )


@catalog.add()
class Dice(LossFunctionWrapper):
    """1 - 2 * sum(y_true * y_pred) / sum(y_true + y_pred), over `axis` or else the whole batch."""

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "dice", axis: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(dice, reduction, name, dtype, axis=axis)


@catalog.add()
class Tversky(LossFunctionWrapper):
    """Like `Dice`, but false positives weigh `alpha` and false negatives `beta`."""

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: str | None = "sum_over_batch_size",
        name: str = "tversky",
        axis: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(tversky, reduction, name, dtype, alpha=alpha, beta=beta, axis=axis)
