"""Questions about symbolic tensors and dtypes."""

from typing import Any

from mirrored import config
from mirrored.graph import dtypes
from mirrored.layers.symbolic import KerasTensor


def is_keras_tensor(x: Any) -> bool:
    """Whether `x` is a symbolic tensor of the functional API, as `Input` gives."""
    return isinstance(x, KerasTensor)


def get_source_inputs(tensor: Any) -> Any:
    """The `Input`s that a symbolic tensor depends on, as a list. Anything else is returned as it is."""
    if not is_keras_tensor(tensor):
        return tensor
    sources, seen, pending = [], set(), [tensor]
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            if x.node is not None and x.node.inputs:
                pending += reversed(x.node.inputs)
            else:
                sources.append(x)
    return sources


def standardize_dtype(dtype: Any) -> str:
    """The name of a dtype that is given as a string, a NumPy type or a Python type. None means `floatx()`."""
    if dtype is None:
        return config.floatx()
    return "string" if dtype in (str, "str", "string") else dtypes.standardize(dtype)


def is_float_dtype(dtype: Any) -> bool:
    """Whether `dtype` is a floating-point type, of any size."""
    return dtypes.is_float(standardize_dtype(dtype))


def is_int_dtype(dtype: Any) -> bool:
    """Whether `dtype` is an integer type, signed or not."""
    return standardize_dtype(dtype).startswith(("int", "uint"))
