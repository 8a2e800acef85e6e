"""Turning `class_weight` into a weight for each label."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph.tensor import Array
from mirrored.training.data.arrays import Data, Field
from mirrored.training.data.stored import in_memory
from mirrored.training.objectives import Outputs, loss_name, map_spec

_SLACK = 1e-2  # tolerance on the sum of a row of probabilities, which may have been rounded to 16 bits


@dataclass(frozen=True)
class ClassWeights:
    """The `class_weight` argument, which becomes sample weights. Classes that are not listed weigh 1."""

    weights: dict[int, float]
    model: Any

    @staticmethod
    def of(class_weight: Any, model: Any) -> "ClassWeights | None":
        if class_weight is not None and not isinstance(class_weight, Mapping):
            raise TypeError(f"`class_weight` must be a dict from class to weight, but got {class_weight!r}.")
        weights = {_class_number(label): weight for label, weight in (class_weight or {}).items()}
        return ClassWeights(weights, model) if weights else None

    def add_to(self, data: Data) -> Data:
        if len(data.nest) != 2 or len(tree.flatten(data.nest[1])) != 1:
            raise ValueError(
                "`class_weight` needs one array as `y`, and no `sample_weight`. Use `sample_weight` alone."
            )
        y = tree.flatten(data.nest[1])[0].values
        if y.dtype == object:
            raise ValueError(
                "`class_weight` needs class numbers as `y`, but got text. Call a `StringLookup` on it first."
            )
        y = in_memory(y)
        classes = np.round(_labels(y, *self._objective(data.nest[1])).astype(np.float64))
        weights = np.ones(classes.shape, np.float32)
        for label, weight in self.weights.items():
            weights[classes == label] = weight
        return replace(data, nest=(*data.nest, Field("class_weight", weights, "float32")))

    def _objective(self, y: Any) -> tuple[Any, int | None]:
        """The loss that `y` is for, and the rank of its output. Each is None if it is not known."""
        losses = map_spec(lambda loss: loss, self.model.loss)
        if not getattr(self.model, "outputs", None):
            return next(iter(filter(None, tree.flatten(losses))), None), None
        outputs = Outputs(self.model.output, self.model._names())
        rows = zip(outputs.spread("y", y), outputs.spread("loss", losses), outputs.values, strict=True)
        return next(((loss, x.ndim) for target, loss, x in rows if target and loss), (None, None))


def _class_number(label: Any) -> int:
    try:
        if float(label).is_integer():
            return int(label)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"The keys of `class_weight` must be class numbers, but one is {label!r}.")


def _labels(y: Array, loss: Any, output_rank: int | None) -> Array:
    """The class of each sample, step or pixel. `y` holds class numbers, or one-hot rows."""
    name = loss_name(loss).lower()
    axis = getattr(loss, "axis", -1) if "crossentropy" in name else -1
    if y.ndim == 1 or (output_rank is not None and y.ndim < output_rank):
        return y
    if y.shape[axis] == 1:
        return y.squeeze(axis)
    if "sparse" in name:
        return y[..., 0] if y.shape[-1] == 1 else y
    if "categorical" in name or (y.min() >= 0 and y.sum(axis, np.float64).max() <= 1 + _SLACK):
        return y.argmax(axis)
    if output_rank is None and "binary" not in name and np.all(y == np.round(y)) and y.max() > 1:
        return y
    if np.all((y == y.max(axis, keepdims=True)).sum(axis) == 1):  # one-hot in other numbers, such as -1 and 1
        return y.argmax(axis)
    raise ValueError(
        f"`class_weight` needs one class for each sample or step, but the rows of `y`, of shape {y.shape}, are not "
        "one-hot. If each number is a label, give `y` and the outputs a last axis of size 1. Or use `sample_weight`."
    )
