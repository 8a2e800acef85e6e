"""Measures of fit between numbers that are not the mean of a loss."""

from typing import Any

from mirrored import losses, ops
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import joint_mask, joint_weights, paired, weighted_pair
from mirrored.metrics.metric import Mean, MeanMetricWrapper, Metric, catalog, functions
from mirrored.ops.checks import one_of
from mirrored.variables import NonRevertibleVariable


@functions.add()
def cosine_similarity(y_true: Any, y_pred: Any, axis: int = -1) -> Tensor:
    return -losses.cosine_similarity(y_true, y_pred, axis)


@catalog.add("cosine_similarity")
class CosineSimilarity(MeanMetricWrapper):
    """The cosine of the angle between target and prediction. Unlike in the loss, 1 is best."""

    def __init__(self, name: str = "cosine_similarity", dtype: Any = None, axis: int = -1) -> None:
        super().__init__(cosine_similarity, name, dtype, axis=axis)


@catalog.add("root_mean_squared_error")
class RootMeanSquaredError(Mean):
    """The square root of the mean of (y_pred - y_true)² over all batches."""

    _direction = "down"

    def __init__(self, name: str = "root_mean_squared_error", dtype: Any = None) -> None:
        super().__init__(name, dtype)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        """Add the squared errors of one batch, weighted by `sample_weight` if that is given."""
        true, pred = paired("RootMeanSquaredError", y_true, y_pred)
        squares = ops.square(pred - true)
        self._accumulate(squares, joint_weights(squares, sample_weight, joint_mask(y_pred, squares)))

    def result(self) -> Tensor:
        return ops.sqrt(super().result())


@catalog.add("r2_score")
class R2Score(Metric):
    """The coefficient of determination, R², for predictions of shape `(samples, outputs)`.

    `class_aggregation` combines the outputs' scores: "uniform_average", "variance_weighted_average", or None to return
    them all. With `num_regressors`, it is the adjusted R² for that many inputs, once there are enough samples.
    """

    _direction = "up"

    def __init__(
        self,
        class_aggregation: str | None = "uniform_average",
        num_regressors: int = 0,
        name: str = "r2_score",
        dtype: Any = None,
    ) -> None:
        super().__init__(dtype, name)
        kinds = (None, "uniform_average", "variance_weighted_average")
        self.class_aggregation = one_of("class_aggregation", class_aggregation, kinds)
        if num_regressors < 0:
            raise ValueError(f"`num_regressors` cannot be negative, but got {num_regressors}.")
        self.num_regressors = num_regressors
        self.num_samples = self._add_sum("num_samples")
        self._sums: list[NonRevertibleVariable] = []

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        # The variance is a small difference of large sums, too small for float32.
        true, pred, weights = (ops.cast(y, "float64") for y in weighted_pair("R2Score", y_true, y_pred, sample_weight))
        if pred.ndim != 2:
            raise ValueError(f"R2Score needs predictions of shape (samples, outputs), but got {pred.shape}.")
        weights = weights + ops.zeros_like(true)
        terms = {"count": 1, "sum": true, "squared_sum": true * true, "residual": ops.square(pred - true)}
        self._sums = self._sums or [self._add_sum(name, pred.shape[1:]) for name in terms]
        for total, term in zip(self._sums, terms.values(), strict=True):
            total.assign_add(ops.sum(weights * term, axis=0))
        self.num_samples.assign_add(ops.sum(ops.cast(ops.any(weights != 0, axis=1), "float64")))

    def result(self) -> Tensor:
        if not self._sums:
            return ops.zeros((), self.dtype)
        count, total, squares, residual = self._sums
        spread = squares - ops.divide_no_nan(total * total, count)
        score = ops.where(residual.value == 0, 1, ops.where(spread > 0, 1 - ops.divide_no_nan(residual, spread), 0))
        if self.class_aggregation == "uniform_average":
            score = ops.mean(score)
        elif self.class_aggregation:
            score = ops.divide_no_nan(ops.sum(score * spread), ops.sum(spread))
        if self.num_regressors:
            freedom = self.num_samples - self.num_regressors - 1
            score = ops.where(freedom > 0, 1 - (1 - score) * ops.divide_no_nan(self.num_samples - 1, freedom), score)
        return ops.cast(score, self.dtype)
