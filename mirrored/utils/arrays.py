"""Preparing arrays on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops
from mirrored.graph.tensor import Array, Tensor


def to_categorical(x: Any, num_classes: int | None = None) -> Any:
    """One-hot encode class numbers: shape `(...)` or `(..., 1)` becomes `(..., num_classes)`.

    `num_classes` defaults to the largest label plus one. A label outside the range raises a `ValueError`.
    """
    if isinstance(x, Tensor) and num_classes:
        return ops.one_hot(ops.squeeze(x, -1) if x.ndim > 1 and x.shape[-1] == 1 else x, num_classes)
    labels = np.array(x, np.int64)
    labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
    classes = num_classes or int(labels.max(initial=0)) + 1
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        raise ValueError(
            f"Label {outside[0]} is outside the valid range [0, {classes}). "
            "Number the classes from 0, and check `num_classes`."
        )
    result = np.zeros((*labels.shape, classes))
    np.put_along_axis(result, labels[..., None], 1, -1)
    return result


def normalize(x: Any, axis: int = -1, order: int = 2) -> Any:
    """Scale `x` to unit norm along `axis`. `order` is 1 for the L1 norm, 2 for L2, and so on. Zeros stay zeros."""
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"`order` must be a whole number, at least 1, but got {order!r}.")
    if isinstance(x, Tensor):
        return x / ops.maximum(ops.sum(abs(x) ** order, axis, keepdims=True) ** (1 / order), 1e-7)
    norm = np.linalg.norm(x, order, axis, keepdims=True)
    return np.asarray(x) / np.where(norm == 0, 1, norm)


def pad_sequences(
    sequences: Sequence[Any],
    maxlen: int | None = None,
    dtype: Any = "int32",
    padding: str = "pre",
    truncating: str = "pre",
    value: Any = 0.0,
) -> Array:
    """Stack sequences of different lengths into one array of shape `(len(sequences), maxlen, ...)`.

    - `maxlen`: the length of the result, by default that of the longest sequence.
    - `padding`: whether short sequences are filled with `value` at their start ("pre") or their end ("post").
    - `truncating`: whether long sequences lose their start ("pre") or their end ("post").
    """
    for name, side in (("padding", padding), ("truncating", truncating)):
        if side not in ("pre", "post"):
            raise ValueError(f'`{name}` must be "pre" or "post", but got {side!r}.')
    if not hasattr(sequences, "__len__") or not all(hasattr(steps, "__len__") for steps in sequences):
        raise ValueError("`sequences` must be a list of sequences. Put a single one in a list.")
    if isinstance(value, str) and np.dtype(dtype).kind not in "OUS":
        raise ValueError(f"`value={value!r}` is text, which dtype {dtype!r} cannot hold. Pass `dtype=object`.")
    length = max(map(len, sequences), default=0) if maxlen is None else maxlen
    step_shape = next((np.shape(steps)[1:] for steps in sequences if len(steps)), ())
    result = np.full((len(sequences), length, *step_shape), value, dtype)
    for number, steps in enumerate(sequences):
        if count := min(len(steps), length):
            kept = np.asarray(steps[-count:] if truncating == "pre" else steps[:count], dtype)
            if kept.shape[1:] != step_shape:
                raise ValueError(f"Sequence {number} has steps of shape {kept.shape[1:]}, but others {step_shape}.")
            result[number, slice(-count, None) if padding == "pre" else slice(count)] = kept
    return result
