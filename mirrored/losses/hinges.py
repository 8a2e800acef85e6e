"""Losses that ask for a margin of 1 between the classes."""

from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import paired
from mirrored.losses.loss import LossFunctionWrapper, catalog
from mirrored.losses.regression import last_axis_mean


def _shortfall(name: str, y_true: Any, y_pred: Any) -> Tensor:
    y_true, y_pred = paired(name, y_true, y_pred)
    signs = ops.where(ops.all((y_true == 0) | (y_true == 1)), 2 * y_true - 1, y_true)
    return ops.maximum(1 - signs * y_pred, 0)


@catalog.add()
def hinge(y_true: Any, y_pred: Any) -> Tensor:
    """mean(max(1 - y_true * y_pred, 0)) along the last axis, with targets as for `Hinge`."""
    return last_axis_mean(_shortfall("hinge", y_true, y_pred))


@catalog.add()
def squared_hinge(y_true: Any, y_pred: Any) -> Tensor:
    """mean(max(1 - y_true * y_pred, 0)²) along the last axis, with targets as for `Hinge`."""
    return last_axis_mean(ops.square(_shortfall("squared_hinge", y_true, y_pred)))


@catalog.add()
def categorical_hinge(y_true: Any, y_pred: Any) -> Tensor:
    """`CategoricalHinge` for each sample."""
    y_true, y_pred = paired("categorical_hinge", y_true, y_pred)
    return ops.maximum(1 + ops.max((1 - y_true) * y_pred, axis=-1) - ops.sum(y_true * y_pred, axis=-1), 0)


@catalog.add()
class Hinge(LossFunctionWrapper):
    """mean(max(1 - y_true * y_pred, 0)), for targets of -1 or 1. If a batch has only 0s and 1s, 0 means -1."""

    def __init__(self, reduction: str | None = "sum_over_batch_size", name: str = "hinge", dtype: Any = None) -> None:
        super().__init__(hinge, reduction, name, dtype)


@catalog.add()
class SquaredHinge(LossFunctionWrapper):
    """mean(max(1 - y_true * y_pred, 0)²), with targets as for `Hinge`."""

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "squared_hinge", dtype: Any = None
    ) -> None:
        super().__init__(squared_hinge, reduction, name, dtype)


@catalog.add()
class CategoricalHinge(LossFunctionWrapper):
    """max(1 + the best wrong score - the right score, 0), for one-hot targets."""

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "categorical_hinge", dtype: Any = None
    ) -> None:
        super().__init__(categorical_hinge, reduction, name, dtype)
