"""Lining up targets, predictions and weights, so that nothing broadcasts by accident."""

from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import cast
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Shape, Tensor, as_tensor
from mirrored.mixed_precision import as_policy


def wide_dtype(dtype: Any) -> str:
    """The dtype in which a loss or metric with this `dtype=` argument computes: float32 at least."""
    name = getattr(dtype, "compute_dtype", None) or dtype or "float32"
    if isinstance(name, dict) or str(name).startswith("mixed_"):
        name = as_policy(name).compute_dtype
    return dtypes.widened(dtypes.standardize(name))


def as_float(x: Any, dtype: str = "float32") -> Tensor:
    """`x` in `dtype` or wider, with its mask and logits."""
    tensor = cast(x, dtype) if isinstance(x, np.ndarray) else as_tensor(x)
    wide = cast(tensor, "float64" if "float64" in (dtype, tensor.dtype) else "float32")
    wide.mask, wide.logits = tensor.mask, tensor.logits
    return wide


def is_built_in(objective: Any) -> bool:
    """Whether a loss or metric wraps a built-in function. Those take labels in any dtype, so they need no cast."""
    return str(getattr(getattr(objective, "fn", None), "__module__", "")).startswith("mirrored.")


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    result = reshape(x, shape)
    if x.logits is not None and x.logits[0] == "sigmoid":
        result.logits = "sigmoid", reshape(x.logits[1], shape)
    return result


def match_ranks(y_true: Tensor, y_pred: Tensor, weights: Any = None) -> tuple[Tensor, Tensor]:
    """If one of the two has an extra last axis of size 1, add it to the other or drop it."""
    short, long = sorted((y_true, y_pred), key=lambda y: y.ndim)
    if long.ndim != short.ndim + 1 or long.shape[-1] != 1:
        return y_true, y_pred
    # Losses average over the last axis, which must not be the one of samples, or of masked or weighted steps.
    is_masked = y_pred.mask is not None and y_pred.mask.ndim == short.ndim
    if short.ndim == 1 or is_masked or getattr(weights, "shape", None) == short.shape:
        short = _reshaped(short, (*short.shape, 1))
    else:
        long = _reshaped(long, long.shape[:-1])
    return (short, long) if y_true.ndim < y_pred.ndim else (long, short)


def paired(name: str, y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Targets and predictions as floats that can be compared element by element."""
    true, pred = match_ranks(as_float(y_true), as_float(y_pred))
    sizes_fit = all(a in (1, b) for a, b in zip(true.shape, pred.shape, strict=False))
    if true.ndim not in (0, pred.ndim) or not sizes_fit:
        raise ValueError(
            f"{name} needs targets of the shape of the predictions, {pred.shape}, but got {true.shape}. "
            "Check the size of the last layer. For class numbers, use the `sparse_categorical_` "
            "loss and metric."
        )
    return true, pred


def one_hot_pair(kind: str, y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """The arguments of `categorical_<kind>`, as floats of one shape."""
    true, pred = as_float(y_true), as_float(y_pred)
    if true.shape == (*pred.shape, 1):
        true = reshape(true, pred.shape)
    if true.shape != pred.shape:
        raise ValueError(
            f"categorical_{kind} needs one-hot targets of the shape of the predictions, {pred.shape}, "
            f"but got {true.shape}. If the targets are class numbers, use 'sparse_categorical_{kind}'."
        )
    return true, pred


def sparse_pair(kind: str, y_true: Any, y_pred: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The arguments of `sparse_categorical_<kind>`: labels with no class axis, and float predictions."""
    labels, pred = as_tensor(y_true), as_float(y_pred)
    axis %= max(pred.ndim, 1)
    before, after = pred.shape[:axis], pred.shape[axis + 1 :]
    if labels.shape not in ((*before, *after), (*before, *after, 1), (*before, 1, *after)):
        fix = f" If the targets are one-hot, use 'categorical_{kind}'." if labels.ndim == pred.ndim else ""
        raise ValueError(
            f"sparse_categorical_{kind} needs class numbers of shape {(*before, *after)} for predictions "
            f"of shape {pred.shape}, but got {labels.shape}.{fix}"
        )
    return reshape(labels, (*before, *after)), pred


def weights_for(values: Tensor, weights: Any, what: str = "sample_weight") -> Tensor:
    """Cast `weights` to the dtype of `values`, and reshape them to broadcast from the batch axis on."""
    tensor = cast(weights, values.dtype)
    if not values.ndim or not tensor.ndim:
        return tensor
    shape = (tensor.shape + (1,) * values.ndim)[: values.ndim]
    left_over = tensor.shape[values.ndim :]
    if any(size != 1 for size in left_over) or any(a not in (1, b) for a, b in zip(shape, values.shape, strict=True)):
        raise ValueError(
            f"The {what} has shape {tensor.shape}, but the values to weigh have shape {values.shape}. "
            "It needs one number for each sample, or for each step of each sample."
        )
    return reshape(tensor, shape)


def joint_weights(values: Tensor, sample_weight: Any, mask: Tensor | None) -> Tensor | None:
    """The product of the sample weights and the mask, or None if there is neither."""
    weights = None if sample_weight is None else weights_for(values, sample_weight)
    if mask is None:
        return weights
    kept = weights_for(values, mask, "mask")
    return kept if weights is None else kept * weights_for(kept, weights)


def weighted_pair(name: str, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Targets and predictions of one shape, and the weight of each element, which a mask makes 0."""
    mask = y_pred.mask if isinstance(y_pred, Tensor) else None
    true, pred = paired(name, y_true, y_pred)
    if true.shape != pred.shape:
        raise ValueError(
            f"{name} needs a target for each prediction, shape {pred.shape}, but got {true.shape}. "
            "Make class numbers one-hot, with `utils.to_categorical`."
        )
    weights = joint_weights(pred, sample_weight, mask)
    return true, pred, cast(1, pred.dtype) if weights is None else weights


def joint_mask(y_pred: Any, values: Tensor) -> Tensor | None:
    """The logical AND of the masks of the predictions and of the loss `values`, or None if neither has one."""
    mask = y_pred.mask if isinstance(y_pred, Tensor) else None
    if mask is None or values.mask is None:
        return values.mask if mask is None else mask
    return mask & values.mask
