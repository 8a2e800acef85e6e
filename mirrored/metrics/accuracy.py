"""How often predictions are right. The functions give 1 or 0 for each sample."""

import math
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.losses.alignment import as_float, one_hot_pair, paired, sparse_pair
from mirrored.losses.regression import last_axis_mean
from mirrored.metrics.metric import MeanMetricWrapper, catalog, functions
from mirrored.ops.integers import LONG_INTEGERS


def _exact(y: Any) -> Tensor:
    """Cast to a float dtype that is wide enough to keep large integer ids distinct."""
    tensor = as_tensor(y)
    return as_float(tensor, "float64" if tensor.dtype in LONG_INTEGERS else "float32")


@functions.add()
def accuracy(y_true: Any, y_pred: Any) -> Tensor:
    y_true, y_pred = paired("Accuracy", *map(_exact, (y_true, y_pred)))
    return ops.cast(y_true == y_pred, "float32")


def _binary_matches(y_true: Any, y_pred: Any, threshold: float) -> Tensor:
    y_true, y_pred = paired("binary_accuracy", y_true, y_pred)
    return ops.cast(y_true == ops.cast(y_pred > threshold, y_true.dtype), "float32")


@functions.add()
def binary_accuracy(y_true: Any, y_pred: Any, threshold: float = 0.5) -> Tensor:
    """The fraction of correct predictions along the last axis. A prediction above `threshold` means 1."""
    return last_axis_mean(_binary_matches(y_true, y_pred, threshold))


@functions.add()
def categorical_accuracy(y_true: Any, y_pred: Any) -> Tensor:
    """1 for each sample whose best prediction is the class of its one-hot target, and else 0."""
    y_true, y_pred = one_hot_pair("accuracy", y_true, y_pred)
    return ops.cast(ops.argmax(y_true, axis=-1) == ops.argmax(_scores(y_pred), axis=-1), "float32")


@functions.add()
def sparse_categorical_accuracy(y_true: Any, y_pred: Any) -> Tensor:
    """1 for each sample whose highest prediction is at its integer label, and else 0."""
    labels, y_pred = sparse_pair("accuracy", y_true, y_pred)
    return ops.cast(labels == ops.argmax(_scores(y_pred), axis=-1), "float32")


@functions.add()
def top_k_categorical_accuracy(y_true: Any, y_pred: Any, k: int = 5) -> Tensor:
    """`TopKCategoricalAccuracy` for each sample: 1 or 0."""
    y_true, y_pred = one_hot_pair("accuracy", y_true, y_pred)
    return sparse_top_k_categorical_accuracy(ops.argmax(y_true, axis=-1), y_pred, k)


@functions.add()
def sparse_top_k_categorical_accuracy(y_true: Any, y_pred: Any, k: int = 5, from_sorted_ids: bool = False) -> Tensor:
    """`SparseTopKCategoricalAccuracy` for each sample: 1 or 0."""
    labels, y_pred = sparse_pair("accuracy", y_true, _exact(y_pred) if from_sorted_ids else y_pred)
    labels = ops.expand_dims(labels, -1)
    if from_sorted_ids:
        return ops.cast(ops.any(y_pred[..., :k] == labels, axis=-1), "float32")
    scores, chosen = _scores(y_pred), ops.cast(labels, "int32") == ops.arange(y_pred.shape[-1])
    own = ops.max(ops.where(chosen, scores, -math.inf), axis=-1, keepdims=True)
    better = ops.sum(ops.cast(scores > own, "float32"), axis=-1, keepdims=True)
    return ops.squeeze(ops.cast((better < k) & (own > -math.inf), "float32"), -1)


def _scores(y_pred: Tensor) -> Tensor:
    """The logits behind a softmax, if known. They rank the same, and save computing and rounding the softmax."""
    return y_pred.logits[1] if y_pred.logits and y_pred.logits[0] == "softmax" else y_pred


@catalog.add("accuracy", "acc")
class Accuracy(MeanMetricWrapper):
    """How often predictions are exactly equal to their targets.

    In `compile`, the string "accuracy" instead picks binary, categorical or sparse categorical accuracy.
    """

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(accuracy, name, dtype)


@catalog.add("binary_accuracy")
class BinaryAccuracy(MeanMetricWrapper):
    """How often predictions match targets of 0 or 1. A prediction above `threshold` means 1."""

    def __init__(self, name: str = "binary_accuracy", dtype: Any = None, threshold: float = 0.5) -> None:
        super().__init__(_binary_matches, name, dtype, threshold=threshold)


@catalog.add("categorical_accuracy")
class CategoricalAccuracy(MeanMetricWrapper):
    """How often the highest prediction is the class of the one-hot target."""

    def __init__(self, name: str = "categorical_accuracy", dtype: Any = None) -> None:
        super().__init__(categorical_accuracy, name, dtype)


@catalog.add("sparse_categorical_accuracy")
class SparseCategoricalAccuracy(MeanMetricWrapper):
    """How often the highest of the `(batch, ..., classes)` predictions is at the integer label."""

    def __init__(self, name: str = "sparse_categorical_accuracy", dtype: Any = None) -> None:
        super().__init__(sparse_categorical_accuracy, name, dtype)


@catalog.add("top_k_categorical_accuracy")
class TopKCategoricalAccuracy(MeanMetricWrapper):
    """How often the class of a one-hot target is among the `k` best predictions. A tie counts as a hit."""

    def __init__(self, k: int = 5, name: str = "top_k_categorical_accuracy", dtype: Any = None) -> None:
        super().__init__(top_k_categorical_accuracy, name, dtype, k=k)


@catalog.add("sparse_top_k_categorical_accuracy")
class SparseTopKCategoricalAccuracy(MeanMetricWrapper):
    """Top-k accuracy for class numbers. With `from_sorted_ids`, predictions are class numbers too, best first."""

    def __init__(
        self,
        k: int = 5,
        name: str = "sparse_top_k_categorical_accuracy",
        dtype: Any = None,
        from_sorted_ids: bool = False,
    ) -> None:
        super().__init__(sparse_top_k_categorical_accuracy, name, dtype, k=k, from_sorted_ids=from_sorted_ids)
