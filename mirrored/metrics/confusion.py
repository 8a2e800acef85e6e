"""Confusion-matrix counts, precision and recall. A prediction above a threshold counts as positive."""

import math
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Shape, Tensor
from mirrored.losses.alignment import weighted_pair
from mirrored.metrics.metric import Metric, catalog
from mirrored.serialization import serialize
from mirrored.variables import NonRevertibleVariable

# What the target and the prediction say in each cell of the confusion matrix.
_CELLS = {
    "true_positives": (True, True),
    "false_positives": (False, True),
    "true_negatives": (False, False),
    "false_negatives": (True, False),
}


class ConfusionMetric(Metric):
    """Keeps the confusion-matrix entries that `_cells` names, each as a weighted count for each threshold."""

    _cells: tuple[str, ...] = tuple(_CELLS)
    thresholds: list[float]
    true_positives: NonRevertibleVariable
    false_positives: NonRevertibleVariable
    true_negatives: NonRevertibleVariable
    false_negatives: NonRevertibleVariable

    def _add_cells(self, labels: Shape = ()) -> None:
        for cell in self._cells:
            setattr(self, cell, self._add_sum(cell, (len(self.thresholds), *labels)))

    def _count(self, true: Tensor, pred: Tensor, weights: Tensor, by_label: bool = False) -> None:
        axes = tuple(range(pred.ndim - by_label))
        # The comparison with every threshold fuses into the sums, so it is never stored.
        above = ops.expand_dims(pred, -1) > ops.cast(np.array(self.thresholds), pred.dtype)
        positive, weights = ops.expand_dims(true, -1) != 0, ops.expand_dims(weights, -1)
        for cell in self._cells:
            is_positive, is_above = _CELLS[cell]
            inside = (positive if is_positive else ~positive) & (above if is_above else ~above)
            counts = ops.sum(ops.where(inside, weights, 0), axis=axes)
            getattr(self, cell).assign_add(ops.cast(ops.transpose(counts) if by_label else counts, "float64"))


def share(part: Any, rest: Any) -> Tensor:
    return ops.divide_no_nan(part, part + rest)


def as_thresholds(given: Any) -> list[float]:
    thresholds = [float(value) for value in np.ravel(given)]
    if not all(0 <= value <= 1 for value in thresholds):
        raise ValueError(f"`thresholds` must be between 0 and 1, but got {given}.")
    return thresholds


class _Count(ConfusionMetric):
    """The result is a number for one threshold, or a vector for a list of them."""

    def __init__(self, thresholds: Any = None, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(dtype, name)
        self.init_thresholds = thresholds
        self.thresholds = [0.5] if thresholds is None else as_thresholds(thresholds)
        self._add_cells()

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self._count(*self._select(*weighted_pair(type(self).__name__, y_true, y_pred, sample_weight)))

    def _select(self, true: Tensor, pred: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return true, pred, weights

    def _values(self) -> Any:
        return self._variables[0]

    def result(self) -> Tensor:
        values = ops.cast(self._values(), self.dtype)
        return values if len(self.thresholds) > 1 else ops.reshape(values, ())

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | {"thresholds": serialize(self.init_thresholds)} if "thresholds" in config else config


@catalog.add("true_positives")
class TruePositives(_Count):
    """How many predictions are above each threshold where the target is true."""

    _cells, _direction = ("true_positives",), "up"


@catalog.add("false_positives")
class FalsePositives(_Count):
    """How many predictions are above each threshold where the target is false."""

    _cells, _direction = ("false_positives",), "down"


@catalog.add("true_negatives")
class TrueNegatives(_Count):
    """How many predictions are at or below each threshold where the target is false."""

    _cells, _direction = ("true_negatives",), "up"


@catalog.add("false_negatives")
class FalseNegatives(_Count):
    """How many predictions are at or below each threshold where the target is true."""

    _cells, _direction = ("false_negatives",), "down"


class _Ratio(_Count):
    """With `top_k`, only that many predictions of a sample can mean yes. With `class_id`, only that class counts."""

    _direction = "up"

    def __init__(
        self,
        thresholds: Any = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(thresholds, name, dtype)
        self.top_k, self.class_id = top_k, class_id
        if top_k is not None and thresholds is None:
            self.thresholds = [-math.inf]

    def _select(self, true: Tensor, pred: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.top_k is None and self.class_id is None:
            return true, pred, weights
        classes = pred.shape[-1]
        if self.top_k is not None:
            if not 1 <= self.top_k <= classes:
                raise ValueError(f"`top_k` must be from 1 to the number of classes, {classes}, but got {self.top_k}.")
            pred = _only_best(pred, self.top_k)
        if self.class_id is not None:
            if pred.ndim < 2 or not -classes <= self.class_id < classes:
                raise ValueError(f"Predictions of shape {pred.shape} have no class {self.class_id} (`class_id`).")
            weights = weights * ops.cast(np.arange(classes) == self.class_id % classes, weights.dtype)
        return true, pred, weights

    def _values(self) -> Any:
        return share(*self._variables[:2])


def _only_best(scores: Tensor, k: int) -> Tensor:
    """All but the `k` best of each row become -inf. Of equal scores, the first is the better."""
    rest = scores
    for _ in range(k):
        best = ops.argmax(rest, axis=-1, keepdims=True) == ops.arange(scores.shape[-1])
        rest = ops.where(best, -math.inf, rest)
    return ops.where(rest == -math.inf, scores, -math.inf)


@catalog.add("precision")
class Precision(_Ratio):
    """True positives over all predicted positives, for targets of 0 or 1.

    - `thresholds`: predictions above it count as positive. The default is 0.5, and a list gives a result for each.
    - `top_k`: only a sample's `top_k` highest predictions can be positive. There is then no default threshold.
    - `class_id`: count only that class of the last axis.
    """

    _cells = ("true_positives", "false_positives")


@catalog.add("recall")
class Recall(_Ratio):
    """True positives over all actual positives. The arguments are those of `Precision`."""

    _cells = ("true_positives", "false_negatives")
