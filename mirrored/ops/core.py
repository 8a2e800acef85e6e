"""Conversion, inspection, and control over gradients."""

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph import custom, dtypes, elementwise, shapes
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Array, Shape, Tensor, as_tensor
from mirrored.ops.dispatch import operation


def to_tensor(x: Any) -> Tensor:
    """Anything that an op accepts, as a tensor. A list that holds tensors is stacked."""
    if isinstance(x, list | tuple) and any(isinstance(leaf, Operators) for leaf in tree.flatten(x)):
        return shapes.concatenate([shapes.reshape(row, (1, *row.shape)) for row in map(to_tensor, x)], 0)
    return as_tensor(x)


def to_ints(values: Any) -> tuple[int, ...]:
    """One integer, or a sequence of them, as a tuple."""
    many = values if isinstance(values, list | tuple) or np.ndim(values) else [values]
    try:
        return tuple(operator.index(value) for value in many)
    except TypeError as error:
        raise TypeError(f"Sizes and axes must be integers known while tracing, but got {values!r}.") from error


def rounded_like(result: Tensor, x: Tensor) -> Tensor:
    """Cast a result that was computed in a wider dtype back to that of `x`, if `x` holds floats."""
    return elementwise.cast(result, x.dtype) if dtypes.is_float(x.dtype) else result


@operation
def convert_to_tensor(x: Any, dtype: Any = None, sparse: Any = None, ragged: Any = None) -> Tensor:
    """Convert an array, variable, number or nested list to a tensor. `sparse` and `ragged` are not supported."""
    if sparse or ragged:
        raise ValueError("Sparse and ragged tensors are not supported. Use a dense tensor and a mask.")
    return to_tensor(x) if dtype is None else cast(x, dtype)


def array(x: Any, dtype: Any = None) -> Tensor:
    """The same as `convert_to_tensor`."""
    return convert_to_tensor(x, dtype)


def convert_to_numpy(x: Any) -> Array:
    """Copy `x` to a NumPy array. It raises inside a compiled step, where tensors have no values yet."""
    return np.array(x)


@operation
def cast(x: Any, dtype: Any) -> Tensor:
    """`x` in another dtype. Floats become integers by rounding towards 0."""
    if not any(isinstance(leaf, Operators) for leaf in tree.flatten(x)):
        return elementwise.cast(x, dtypes.standardize(dtype))
    # Bypass a variable's autocast, or a cast to float32 would first round to the layer's half precision.
    tensor = x.value if hasattr(x, "__tensor__") else to_tensor(x)
    result = elementwise.cast(tensor, dtypes.standardize(dtype))
    if result is not tensor and dtypes.is_float(result.dtype):
        result.logits = tensor.logits
    return result


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor. Arrays, variables and the functional API's symbolic tensors are not."""
    return isinstance(x, Tensor)


def shape(x: Any) -> Shape:
    """The shape of `x`, as a tuple of Python integers. A symbolic tensor has None for an unknown size."""
    return tuple(x.shape) if hasattr(x, "shape") else to_tensor(x).shape


def ndim(x: Any) -> int:
    """The number of axes of `x`."""
    return len(shape(x))


def size(x: Any) -> int:
    """The number of elements of `x`."""
    return math.prod(shape(x))


def dtype(x: Any) -> str:
    """The name of the dtype of `x`, such as "float32"."""
    return dtypes.standardize(x.dtype) if hasattr(x, "dtype") else to_tensor(x).dtype


@operation
def stop_gradient(variable: Any) -> Tensor:
    """The same values, which gradients treat as constants."""
    return custom.stop_gradient(to_tensor(variable))


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(result, gradient_fn)`, so that `gradient_fn` gives its gradient.

    `gradient_fn` takes the gradient of the result, and returns one for each positional argument. Nothing else gets a
    gradient, so pass weights as arguments.
    """

    @wraps(f)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        inputs = [to_tensor(argument) for argument in args]
        result, gradient = f(*inputs, **kwargs)

        def rule(*upstream: Tensor) -> list[Tensor | None]:
            given = tree.flatten(gradient(tree.pack_like(result, upstream)))
            if len(given) != len(inputs):
                raise ValueError(
                    f"{f.__name__} takes {len(inputs)} tensors, but its gradient function gave {len(given)}."
                )
            return [None if g is None else to_tensor(g) for g in given]

        outputs = [to_tensor(leaf) for leaf in tree.flatten(result)]
        return tree.pack_like(result, custom.with_gradient(outputs, inputs, rule))

    return decorated
