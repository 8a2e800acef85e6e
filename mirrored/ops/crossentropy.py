"""The cross-entropies, always computed in float32 or wider.

Given the output of a softmax or a sigmoid, they use its logits, which have not been rounded or saturated. Other
probabilities are clipped away from 0 and 1, as in Keras.
"""

from typing import Any

from mirrored import config
from mirrored.graph.elementwise import where
from mirrored.graph.normalization import log_softmax, negative_log_likelihood, widen
from mirrored.graph.reductions import reduce, require
from mirrored.graph.shapes import axis_of, replaced, reshape
from mirrored.graph.tensor import Tensor
from mirrored.ops.activations import softplus
from mirrored.ops.arithmetic import clip, log
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.creation import positions
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import squeeze


def _logits(output: Tensor, from_logits: bool, activation: str) -> Tensor | None:
    if from_logits:
        return widen(output)
    return widen(output.logits[1]) if output.logits and output.logits[0] == activation else None


def _clipped(probabilities: Tensor) -> Tensor:
    return clip(probabilities, config.epsilon(), 1 - config.epsilon())


def _softmax_logits(output: Tensor, from_logits: bool, axis: int) -> Tensor | None:
    is_known = from_logits or axis_of(axis, output.ndim) == output.ndim - 1
    return _logits(output, from_logits, "softmax") if is_known else None


def _log_probabilities(output: Tensor, from_logits: bool, axis: int) -> Tensor:
    if (logits := _softmax_logits(output, from_logits, axis)) is not None:
        return log_softmax(logits, axis)
    return log(_clipped(widen(output) / reduce("sum", widen(output), axis, keepdims=True)))


def _same_shape(target: Any, output: Tensor, name: str, advice: str) -> Tensor:
    tensor = cast(target, "float64" if output.dtype == "float64" else "float32")
    if tensor.shape != output.shape:
        raise ValueError(f"{name} needs targets of the outputs' shape {output.shape}, but got {tensor.shape}. {advice}")
    return tensor


@operation
def categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    """-sum(target * log(output)) along `axis`, for one-hot targets."""
    output = to_tensor(output)
    advice = "For integer labels, use sparse_categorical_crossentropy."
    target = _same_shape(target, output, "categorical_crossentropy", advice)
    terms = target * _log_probabilities(output, from_logits, axis)
    return squeeze(-reduce("sum", terms, axis, keepdims=True), axis)


@operation
def sparse_categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    """-log(output[target]) along `axis`. A target outside the classes raises."""
    target, output = to_tensor(target), to_tensor(output)
    axis = axis_of(axis, output.ndim)
    classes, column = output.shape[axis], replaced(output.shape, axis, 1)
    expected = output.shape[:axis] + output.shape[axis + 1 :]
    if target.shape not in (expected, (*expected, 1), column):
        raise ValueError(
            f"sparse_categorical_crossentropy needs labels of shape {expected} for outputs of shape "
            f"{output.shape}, but got {target.shape}. For one-hot targets, use categorical_crossentropy."
        )
    labels = reshape(target, column)
    require(
        (labels >= 0) & (labels < classes),
        labels,
        f"Label {{value}} is outside the valid range [0, {classes}): "
        f"the outputs have {classes} classes, numbered 0 to {classes - 1}.",
    )
    # A comparison, unlike a gather, fuses with the softmax into one kernel.
    chosen = cast(labels, "int32") == positions(classes, axis, output.ndim)
    if (logits := _softmax_logits(output, from_logits, axis)) is not None:
        return squeeze(negative_log_likelihood(logits, chosen, axis), axis)
    terms = where(chosen, _log_probabilities(output, from_logits, axis), 0)
    return squeeze(-reduce("sum", terms, axis, keepdims=True), axis)


@operation
def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Tensor:
    """-(target * log(output) + (1 - target) * log(1 - output)), for each element, with no reduction."""
    output = to_tensor(output)
    target = _same_shape(target, output, "binary_crossentropy", "Give the model one output for each target.")
    logits = _logits(output, from_logits, "sigmoid")
    if logits is not None:
        return target * softplus(-logits) + (1 - target) * softplus(logits)
    probabilities = _clipped(widen(output))
    return -(target * log(probabilities) + (1 - target) * log(1 - probabilities))
