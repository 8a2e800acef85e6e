"""Making tensors of Keras's arguments, with Keras's default dtypes."""

from typing import Any

import numpy as np
from keras.src.backend.common import standardize_dtype
from keras.src.backend.config import floatx

from mirrored import ops, tree
from mirrored.devices.copying import to_host
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Tensor


def convert_to_tensor(x: Any, dtype: Any = None, sparse: Any = None, ragged: Any = None) -> Tensor:
    """Convert `x`. With no `dtype`, 64-bit arrays become 32-bit, as in Keras, but integers only if they fit."""
    if sparse or ragged:
        raise ValueError("The mirrored back end has no sparse or ragged tensors. Use a dense tensor and a mask.")
    if dtype is not None:
        return cast(x, dtype)
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Operators):
        return ops.convert_to_tensor(x)
    if isinstance(x, list | tuple) and any(isinstance(leaf, Operators) for leaf in tree.flatten(x)):
        return ops.stack([convert_to_tensor(row) for row in x])
    array = np.asarray(to_host(x))
    return ops.convert_to_tensor(array, _default_dtype(array, is_typed=hasattr(x, "dtype")))


def _default_dtype(array: np.ndarray[Any, Any], is_typed: bool) -> str | None:
    if array.dtype == np.float64:
        return floatx() if not is_typed or floatx() == "float64" else "float32"
    if array.dtype == np.int64 and array.min(initial=0) >= -(2**31) and array.max(initial=0) < 2**31:
        return "int32"
    return None


def cast(x: Any, dtype: Any) -> Tensor:
    return ops.cast(x, standardize_dtype(dtype))


def convert_to_numpy(x: Any) -> np.ndarray[Any, Any]:
    return np.array(x)
