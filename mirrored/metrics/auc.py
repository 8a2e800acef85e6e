"""The area under the ROC or the precision-recall curve."""

from typing import Any, Self

import numpy as np

from mirrored import ops
from mirrored.config import epsilon
from mirrored.graph.tensor import Tensor
from mirrored.losses.alignment import weighted_pair
from mirrored.metrics.confusion import ConfusionMetric, as_thresholds, share
from mirrored.metrics.metric import catalog
from mirrored.ops.checks import one_of

_HEIGHTS = {"interpolation": lambda a, b: (a + b) / 2, "minoring": ops.minimum, "majoring": ops.maximum}


@catalog.add("auc")
class AUC(ConfusionMetric):
    """The area under the ROC curve or, with `curve="PR"`, the precision-recall curve, for targets of 0 or 1.

    - `num_thresholds`, `thresholds`: the curve is sampled at that many evenly spaced thresholds, or at those listed.
    - `summation_method`: "interpolation" between the samples, or the lower ("minoring") or higher ("majoring") of each
      two.
    - `multi_label`: give each label of `(samples, labels)` predictions its own curve, and average the areas.
    - `label_weights`: a weight for each label.
    - `from_logits`: apply a sigmoid to the predictions first.
    """

    _direction = "up"

    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        summation_method: str = "interpolation",
        name: str | None = None,
        dtype: Any = None,
        thresholds: Any = None,
        multi_label: bool = False,
        num_labels: int | None = None,
        label_weights: Any = None,
        from_logits: bool = False,
    ) -> None:
        super().__init__(dtype, name)
        if thresholds is None and num_thresholds < 2:
            raise ValueError(f"`num_thresholds` must be at least 2, but got {num_thresholds}.")
        if num_labels and not multi_label:
            raise ValueError("`num_labels` is only for `multi_label=True`.")
        self._given = None if thresholds is None else sorted(as_thresholds(thresholds))
        inner = np.linspace(0, 1, num_thresholds)[1:-1].tolist() if self._given is None else self._given
        self.thresholds = [-epsilon(), *inner, 1 + epsilon()]
        self.num_thresholds = len(self.thresholds)
        self.curve = one_of("curve", curve.upper(), ("ROC", "PR"))
        self.summation_method = one_of("summation_method", summation_method.lower(), tuple(_HEIGHTS))
        self.multi_label, self.num_labels, self.from_logits = multi_label, num_labels, from_logits
        self.label_weights = None if label_weights is None else np.asarray(label_weights, "float32")
        if num_labels or not multi_label:
            self._add_cells((num_labels,) if num_labels else ())

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        true, pred, weights = weighted_pair("AUC", y_true, y_pred, sample_weight)
        if self.multi_label and pred.ndim != 2:
            raise ValueError(f"With `multi_label`, AUC needs predictions of shape (samples, labels), not {pred.shape}.")
        if not self._variables:
            self._add_cells(pred.shape[1:])
        if self.label_weights is not None and not self.multi_label:
            weights = weights * self.label_weights
        self._count(true, ops.sigmoid(pred) if self.from_logits else ops.clip(pred, 0, 1), weights, self.multi_label)

    def result(self) -> Tensor:
        if not self._variables:
            return ops.zeros((), self.dtype)
        areas = ops.sum(self._strips(), axis=0)
        if self.multi_label and self.label_weights is not None:
            return ops.cast(
                ops.divide_no_nan(ops.sum(areas * self.label_weights), self.label_weights.sum()), self.dtype
            )
        return ops.cast(ops.mean(areas), self.dtype)

    def _strips(self) -> Tensor:
        recall = share(self.true_positives, self.false_negatives)
        if self.curve == "ROC":
            x, y = share(self.false_positives, self.true_negatives), recall
        elif self.summation_method == "interpolation":
            return self._precision_strips()
        else:
            x, y = recall, share(self.true_positives, self.false_positives)
        return (x[:-1] - x[1:]) * _HEIGHTS[self.summation_method](y[:-1], y[1:])

    def _precision_strips(self) -> Tensor:
        """The areas under the PR curve. It interpolates the true positives linearly, since precision is not linear."""
        hits, predicted = self.true_positives.value, self.true_positives + self.false_positives
        gained = hits[:-1] - hits[1:]
        slope = ops.divide_no_nan(gained, ops.maximum(predicted[:-1] - predicted[1:], 0))
        growth = ops.divide_no_nan(predicted[:-1], predicted[1:])
        curved = (hits[1:] - slope * predicted[1:]) * ops.log(ops.where(growth > 0, growth, 1))
        return ops.divide_no_nan(slope * (gained + curved), hits[1:] + self.false_negatives[1:])

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | {"thresholds": self._given} if "thresholds" in config else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if isinstance(config.get("label_weights"), dict):  # Keras writes them as a tensor
            config = config | {"label_weights": config["label_weights"]["config"]["value"]}
        return cls(**config)
