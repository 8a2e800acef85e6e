"""Primitives that work on each element alone. They broadcast as NumPy does."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.tensor import Shape, Tensor, as_tensor, constant
from mirrored.graph.trace import emit

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite"}
_LOGICAL = {"logical_and", "logical_or", "logical_not"}
_CLOSED_ON_BOOLS = {"multiply", "maximum", "minimum"}
_CLOSED_ON_INTEGERS = {"add", "subtract", "floor_divide", "mod", "power", "negative", "abs", "sign", "relu"}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def promote(*operands: Any, at_least: str = "bool") -> list[Tensor]:
    """The operands as tensors of one dtype. A plain number adapts to the tensors beside it."""
    values = [value if _is_scalar(value) else as_tensor(value) for value in operands]
    dtype = reduce(dtypes.promote, (v.dtype for v in values if isinstance(v, Tensor)), "bool")
    wants_float = at_least == "float32" or any(isinstance(v, float | np.floating) for v in values)
    integers = [v for v in values if isinstance(v, int | np.integer) and not isinstance(v, bool)]
    if wants_float and not dtypes.is_float(dtype):
        dtype = "float32"
    elif dtype == "bool" and (integers or at_least == "int32"):
        dtype = "int32"
    for value in () if dtypes.is_float(dtype) else integers:
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            dtype = dtypes.promote(dtype, constant(int(value)).dtype)
    return [cast(v, dtype) if isinstance(v, Tensor) else constant(v, dtype) for v in values]


def joint_shape(op: str, tensors: Sequence[Tensor]) -> Shape:
    shapes = {tensor.shape for tensor in tensors} - {()}
    if len(shapes) < 2:
        return shapes.pop() if shapes else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(tensor.shape) for tensor in tensors)
        raise ValueError(f"{op} needs shapes that broadcast together, but got {listed}.") from None


def apply(op: str, *operands: Any) -> Tensor:
    """Any elementwise primitive but those that have a function below, by its name."""
    if op == "power" and _is_scalar(operands[1]) and operands[1] in (2, 3):
        square = apply("multiply", *promote(*operands)[:1] * 2)  # exact, and far cheaper than pow
        return square if operands[1] == 2 else square * operands[0]
    if op in _LOGICAL:
        inputs = [cast(operand, "bool") for operand in operands]
    elif op in _COMPARISONS or op in _CLOSED_ON_BOOLS:
        inputs = promote(*operands)
    else:
        inputs = promote(*operands, at_least="int32" if op in _CLOSED_ON_INTEGERS else "float32")
    return emit(op, inputs, (joint_shape(op, inputs), "bool" if op in _COMPARISONS else inputs[0].dtype))


def cast(x: Any, dtype: str) -> Tensor:
    if not isinstance(x, Tensor) and not hasattr(x, "__tensor__"):
        return constant(x, dtype)
    tensor = as_tensor(x)
    return tensor if tensor.dtype == dtype else emit("cast", [tensor], (tensor.shape, dtype))


def where(condition: Any, a: Any, b: Any) -> Tensor:
    inputs = [cast(condition, "bool"), *promote(a, b)]
    return emit("where", inputs, (joint_shape("where", inputs), inputs[1].dtype))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if joint_shape("broadcast_to", [x, Tensor(shape, x.dtype)]) != shape:
        raise ValueError(f"A tensor of shape {x.shape} cannot be broadcast to {shape}.")
    return x if x.shape == shape else emit("broadcast", [x], (shape, x.dtype), shape=shape)


def full(shape: Shape, value: float, dtype: str) -> Tensor:
    return broadcast(constant(value, dtype), shape)


def uniform(key: Tensor, shape: Shape) -> Tensor:
    """float32 numbers in [0, 1) that depend only on the int64 `key` and each element's global index."""
    # The index is the sum of two small constants, cut where they are smallest together.
    cut = min(range(len(shape) + 1), key=lambda i: np.prod(shape[:i]) + np.prod(shape[i:]))
    low = np.arange(np.prod(shape[cut:], dtype=np.int64)).reshape(shape[cut:])
    high = np.arange(np.prod(shape[:cut], dtype=np.int64)).reshape(shape[:cut] + (1,) * low.ndim) * low.size
    index = constant(high, "int64") + constant(low, "int64")
    return emit("uniform", [key, index], (shape, "float32"))
