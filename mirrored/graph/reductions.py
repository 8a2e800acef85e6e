"""Reductions, and the checks that are built on them."""

import math
from collections.abc import Sequence

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.elementwise import cast, where
from mirrored.graph.shapes import axes_of, reshape
from mirrored.graph.tensor import Shape, Tensor, constant
from mirrored.graph.trace import current_trace, emit

Axes = int | Sequence[int] | None


def reduce(op: str, x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`op` is "sum", "prod", "max" or "min". Halves and small integers accumulate in 32 bits."""
    axes = axes_of(axis, x.ndim)
    wide = cast(x, dtypes.accumulator(x.dtype))
    if long_axes := tuple(a for a in axes if x.shape[a] != 1):
        shape = tuple(1 if a in axes else size for a, size in enumerate(x.shape))
        wide = emit(op, [wide], (shape, wide.dtype), axes=long_axes)
    result = cast(wide, x.dtype) if dtypes.is_float(x.dtype) or op in ("max", "min") else wide
    return result if keepdims else reshape(result, [s for a, s in enumerate(x.shape) if a not in axes])


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    dtype = x.dtype if dtypes.is_float(x.dtype) else "float32"
    count = math.prod(x.shape[a] for a in axes_of(axis, x.ndim))
    average = reduce("sum", cast(x, dtypes.widened(dtype)), axis, keepdims) / count
    return cast(average, dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape` by summing."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [a for a, size in enumerate(aligned) if size == 1], keepdims=True), shape)


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    """Whether no float in any of the tensors is infinite or NaN."""
    floats = [tensor for tensor in tensors if dtypes.is_float(tensor.dtype) and tensor.size]
    return emit("all_finite", floats, ((), "bool")) if floats else constant(True)


def require(valid: Tensor, values: Tensor, message: str) -> None:
    """Raise ValueError unless all of `valid` holds. One of the offending `values` replaces "{value}".

    In a compiled step the error comes when the host next looks. The bad step, and any queued behind it,
    change no variable.
    """
    wide = cast(values, "float64")
    offenders = where(wide > -np.inf, wide, np.inf)  # -inf stands for "none", and NaN would be lost
    worst = reduce("max", where(valid, -np.inf, offenders))
    trace = current_trace()
    if worst.data is not None:
        raise_if_failed(float(worst), message)
    elif trace is not None:
        trace.checks.append((worst, message))


def raise_if_failed(worst: float, message: str) -> None:
    if worst > -np.inf:
        raise ValueError(message.replace("{value}", "NaN or infinity" if worst == np.inf else f"{worst:.10g}"))
