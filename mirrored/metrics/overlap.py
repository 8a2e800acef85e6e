"""F-scores and intersection over union: how well the predicted members of each class match the actual ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.losses.alignment import as_float, joint_weights, match_ranks, weighted_pair
from mirrored.metrics.metric import Metric, catalog
from mirrored.ops.checks import one_of


class _Overlap(Metric):
    """Keeps three weighted counts for each class: actual members, predicted members, and true positives."""

    _direction = "up"

    def _count(self, true: Tensor, pred: Tensor, weights: Any) -> None:
        """`true` and `pred` hold 0 or 1, and their last axis is that of the classes."""
        terms = {"actual": true, "predicted": pred, "shared": true * pred}
        totals = self._variables or [self._add_sum(name, pred.shape[-1:]) for name in terms]
        for total, term in zip(totals, terms.values(), strict=True):
            total.assign_add(ops.cast(ops.sum(term * weights, axis=tuple(range(pred.ndim - 1))), "float64"))

    def _score(self, actual: Tensor, predicted: Tensor, shared: Tensor) -> Tensor:
        raise NotImplementedError

    def result(self) -> Tensor:
        score = self._score(*(total.value for total in self._variables)) if self._variables else 0
        return ops.cast(score, self.dtype)


@catalog.add("fbeta_score", "f_beta_score")
class FBetaScore(_Overlap):
    """The harmonic mean of precision and recall, in which recall weighs `beta`² times as much.

    Targets are one-hot or multi-hot. Predictions above `threshold` mean yes; without one, the highest does.
    `average` is None for a score for each class, or "micro", "macro" or "weighted".
    """

    def __init__(
        self,
        average: str | None = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str = "fbeta_score",
        dtype: Any = None,
    ) -> None:
        super().__init__(dtype, name)
        if beta <= 0:
            raise ValueError(f"`beta` must be positive, but got {beta}.")
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"`threshold` must be None, or above 0 and at most 1, but got {threshold}.")
        self.average = one_of("average", average, (None, "micro", "macro", "weighted"))
        self.beta, self.threshold = beta, threshold

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        true, pred, weights = weighted_pair(type(self).__name__, y_true, y_pred, sample_weight)
        if pred.ndim < 2:
            raise ValueError(f"{type(self).__name__} needs predictions of shape (samples, classes), not {pred.shape}.")
        if self.threshold is None:
            chosen = (pred >= ops.max(pred, axis=-1, keepdims=True)) & (ops.abs(pred) > 1e-9)
        else:
            chosen = pred > self.threshold
        self._count(true, ops.cast(chosen, true.dtype), weights)

    def _score(self, actual: Tensor, predicted: Tensor, shared: Tensor) -> Tensor:
        if self.average == "micro":
            actual, predicted, shared = ops.sum(actual), ops.sum(predicted), ops.sum(shared)
        scores = ops.divide_no_nan(shared * (1 + self.beta**2), actual * self.beta**2 + predicted)
        if self.average == "weighted":
            return ops.divide_no_nan(ops.sum(scores * actual), ops.sum(actual))
        return ops.mean(scores) if self.average == "macro" else scores


@catalog.add("f1_score")
class F1Score(FBetaScore):
    """`FBetaScore` with a `beta` of 1."""

    def __init__(
        self, average: str | None = None, threshold: float | None = None, name: str = "f1_score", dtype: Any = None
    ) -> None:
        super().__init__(average, 1.0, threshold, name, dtype)


@catalog.add()
class IoU(_Overlap):
    """Intersection over union, averaged over those of `target_class_ids` that have appeared.

    Targets and predictions are integer labels. With `sparse_y_true=False` or `sparse_y_pred=False`, they are scores
    along `axis` instead. Targets equal to `ignore_class` are left out.
    """

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
    ) -> None:
        super().__init__(None if str(dtype).startswith("int") else dtype, name)  # Keras's files give its counts' type
        if not all(0 <= number < num_classes for number in target_class_ids):
            raise ValueError(f"`target_class_ids` must be from 0 to {num_classes - 1}, but got {target_class_ids}.")
        self.num_classes, self.target_class_ids, self.ignore_class = num_classes, list(target_class_ids), ignore_class
        self.sparse_y_true, self.sparse_y_pred, self.axis = sparse_y_true, sparse_y_pred, axis

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        true, pred = match_ranks(self._classes(y_true, self.sparse_y_true), self._classes(y_pred, self.sparse_y_pred))
        if true.shape != pred.shape:
            raise ValueError(
                f"{type(self).__name__} needs class numbers of one shape, but got targets of {true.shape} and "
                f"predictions of {pred.shape}. If the model gives a score for each class, pass `sparse_y_pred=False`."
            )
        valid = (true >= 0) & (true < self.num_classes) & (pred >= 0) & (pred < self.num_classes)
        if self.ignore_class is not None:
            valid &= true != self.ignore_class
        counted = ops.cast(valid, "float32")
        weights = joint_weights(counted, sample_weight, as_tensor(y_pred).mask)
        counted = ops.expand_dims(counted if weights is None else counted * weights, -1)
        self._count(ops.one_hot(true, self.num_classes), ops.one_hot(pred, self.num_classes), counted)

    def _classes(self, y: Any, sparse: bool) -> Tensor:
        return ops.cast(y, "int32") if sparse else ops.argmax(y, axis=self.axis)

    def _score(self, actual: Tensor, predicted: Tensor, shared: Tensor) -> Tensor:
        union = actual + predicted - shared
        counted = ops.cast((union > 0) & np.isin(np.arange(self.num_classes), self.target_class_ids), union.dtype)
        return ops.divide_no_nan(ops.sum(ops.divide_no_nan(shared, union) * counted), ops.sum(counted))


@catalog.add()
class MeanIoU(IoU):
    """`IoU` of all the classes."""

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
    ) -> None:
        super().__init__(num_classes, range(num_classes), name, dtype, ignore_class, sparse_y_true, sparse_y_pred, axis)


@catalog.add()
class OneHotIoU(IoU):
    """`IoU` for one-hot targets."""

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ) -> None:
        super().__init__(num_classes, target_class_ids, name, dtype, ignore_class, False, sparse_y_pred, axis)


@catalog.add()
class OneHotMeanIoU(MeanIoU):
    """`MeanIoU` for one-hot targets."""

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ) -> None:
        super().__init__(num_classes, name, dtype, ignore_class, False, sparse_y_pred, axis)


@catalog.add("binary_io_u")
class BinaryIoU(IoU):
    """`IoU` of two classes. A prediction of at least `threshold` means class 1."""

    def __init__(
        self,
        target_class_ids: Sequence[int] = (0, 1),
        threshold: float = 0.5,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(2, target_class_ids, name, dtype)
        self.threshold = threshold

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        scores = as_float(y_pred)
        classes = scores >= self.threshold
        classes.mask = scores.mask
        super().update_state(y_true, classes, sample_weight)
