"""Losses between numbers. Each is a mean over the last axis."""

from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import paired
from mirrored.losses.loss import LossFunctionWrapper, catalog


def last_axis_mean(values: Tensor) -> Tensor:
    return ops.mean(values, axis=-1) if values.ndim else values


@catalog.add("mse", "MSE")
def mean_squared_error(y_true: Any, y_pred: Any) -> Tensor:
    y_true, y_pred = paired("mean_squared_error", y_true, y_pred)
    return last_axis_mean(ops.square(y_pred - y_true))


@catalog.add("mae", "MAE")
def mean_absolute_error(y_true: Any, y_pred: Any) -> Tensor:
    y_true, y_pred = paired("mean_absolute_error", y_true, y_pred)
    return last_axis_mean(ops.abs(y_pred - y_true))


@catalog.add()
class MeanSquaredError(LossFunctionWrapper):
    """mean((y_pred - y_true)²)"""

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "mean_squared_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(mean_squared_error, reduction, name, dtype)


@catalog.add()
class MeanAbsoluteError(LossFunctionWrapper):
    """mean(|y_pred - y_true|)"""

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "mean_absolute_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(mean_absolute_error, reduction, name, dtype)
