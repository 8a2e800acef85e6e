"""Losses between numbers. Each reduces the last axis."""

import math
from typing import Any

from mirrored import config, ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import paired
from mirrored.losses.loss import LossFunctionWrapper, catalog


def last_axis_mean(values: Tensor) -> Tensor:
    return ops.mean(values, axis=-1) if values.ndim else values


@catalog.add("mse", "MSE")
def mean_squared_error(y_true: Any, y_pred: Any) -> Tensor:
    """mean((y_pred - y_true)²), along the last axis."""
    y_true, y_pred = paired("mean_squared_error", y_true, y_pred)
    return last_axis_mean(ops.square(y_pred - y_true))


@catalog.add("mae", "MAE")
def mean_absolute_error(y_true: Any, y_pred: Any) -> Tensor:
    """mean(|y_pred - y_true|), along the last axis."""
    y_true, y_pred = paired("mean_absolute_error", y_true, y_pred)
    return last_axis_mean(ops.abs(y_pred - y_true))


@catalog.add("mape", "MAPE")
def mean_absolute_percentage_error(y_true: Any, y_pred: Any) -> Tensor:
    """100 * mean(|y_pred - y_true| / |y_true|), along the last axis."""
    y_true, y_pred = paired("mean_absolute_percentage_error", y_true, y_pred)
    return 100 * last_axis_mean(ops.abs(y_pred - y_true) / ops.maximum(ops.abs(y_true), config.epsilon()))


@catalog.add("msle", "MSLE")
def mean_squared_logarithmic_error(y_true: Any, y_pred: Any) -> Tensor:
    """mean((log(1 + y_pred) - log(1 + y_true))²), along the last axis. Negative values count as 0."""
    pair = paired("mean_squared_logarithmic_error", y_true, y_pred)
    true, pred = (ops.log1p(ops.maximum(y, config.epsilon())) for y in pair)
    return last_axis_mean(ops.square(pred - true))


@catalog.add("huber_loss")
def huber(y_true: Any, y_pred: Any, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta` and a straight line beyond, averaged along the last axis."""
    if delta <= 0:
        raise ValueError(f"The Huber loss needs a positive `delta`, but got {delta}.")
    y_true, y_pred = paired("huber", y_true, y_pred)
    error = ops.abs(y_pred - y_true)
    return last_axis_mean(ops.where(error <= delta, 0.5 * ops.square(error), delta * (error - 0.5 * delta)))


@catalog.add("logcosh")
def log_cosh(y_true: Any, y_pred: Any) -> Tensor:
    """mean(log(cosh(y_pred - y_true))), along the last axis."""
    y_true, y_pred = paired("log_cosh", y_true, y_pred)
    error = y_pred - y_true
    return last_axis_mean(error + ops.softplus(-2 * error) - math.log(2))  # cosh itself would overflow


@catalog.add()
def poisson(y_true: Any, y_pred: Any) -> Tensor:
    """mean(y_pred - y_true * log(y_pred)), along the last axis."""
    y_true, y_pred = paired("poisson", y_true, y_pred)
    return last_axis_mean(y_pred - y_true * ops.log(y_pred + config.epsilon()))


@catalog.add("kld", "KLD", "kullback_leibler_divergence")
def kl_divergence(y_true: Any, y_pred: Any) -> Tensor:
    """sum(y_true * log(y_true / y_pred)), along the last axis. Both are clipped to between 1e-7 and 1."""
    true, pred = (ops.clip(y, config.epsilon(), 1) for y in paired("kl_divergence", y_true, y_pred))
    return ops.sum(true * ops.log(true / pred), axis=-1)


@catalog.add()
def cosine_similarity(y_true: Any, y_pred: Any, axis: int = -1) -> Tensor:
    """Minus the cosine of the angle between the vectors along `axis`, so -1 is best."""
    true, pred = (ops.normalize(y, axis) for y in paired("cosine_similarity", y_true, y_pred))
    return -ops.sum(true * pred, axis=axis)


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


@catalog.add()
class MeanAbsolutePercentageError(LossFunctionWrapper):
    """100 * mean(|y_pred - y_true| / |y_true|)"""

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "mean_absolute_percentage_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(mean_absolute_percentage_error, reduction, name, dtype)


@catalog.add()
class MeanSquaredLogarithmicError(LossFunctionWrapper):
    """mean((log(1 + y_pred) - log(1 + y_true))²)"""

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str = "mean_squared_logarithmic_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(mean_squared_logarithmic_error, reduction, name, dtype)


@catalog.add()
class Huber(LossFunctionWrapper):
    """Half the squared error up to `delta`, and a straight line from there on."""

    def __init__(
        self,
        delta: float = 1.0,
        reduction: str | None = "sum_over_batch_size",
        name: str = "huber_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(huber, reduction, name, dtype, delta=delta)


@catalog.add()
class LogCosh(LossFunctionWrapper):
    """mean(log(cosh(y_pred - y_true)))"""

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "log_cosh", dtype: Any = None
    ) -> None:
        super().__init__(log_cosh, reduction, name, dtype)


@catalog.add()
class Poisson(LossFunctionWrapper):
    """mean(y_pred - y_true * log(y_pred))"""

    def __init__(self, reduction: str | None = "sum_over_batch_size", name: str = "poisson", dtype: Any = None) -> None:
        super().__init__(poisson, reduction, name, dtype)


@catalog.add()
class KLDivergence(LossFunctionWrapper):
    """sum(y_true * log(y_true / y_pred))"""

    def __init__(
        self, reduction: str | None = "sum_over_batch_size", name: str = "kl_divergence", dtype: Any = None
    ) -> None:
        super().__init__(kl_divergence, reduction, name, dtype)


@catalog.add()
class CosineSimilarity(LossFunctionWrapper):
    """Minus the cosine of the angle between target and prediction, so -1 is best."""

    def __init__(
        self,
        axis: int = -1,
        reduction: str | None = "sum_over_batch_size",
        name: str = "cosine_similarity",
        dtype: Any = None,
    ) -> None:
        super().__init__(cosine_similarity, reduction, name, dtype, axis=axis)
