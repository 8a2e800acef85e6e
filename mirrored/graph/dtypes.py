"""Element types. A dtype is its name, as in Keras."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

ITEMSIZE = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "uint16": 2,
    "int16": 2,
    "uint32": 4,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
HALF_PRECISION = ("float16", "bfloat16")
FLOATS = (*HALF_PRECISION, "float32", "float64")


def standardize(dtype: Any) -> str:
    """The name of a dtype given as a string, a NumPy type or a Python type."""
    if isinstance(dtype, str):
        name = {"float": "float32", "int": "int32"}.get(dtype, dtype)
    else:
        name = "float32" if dtype is float else "int32" if dtype is int else np.dtype(dtype).name
    if name.startswith(("str", "bytes", "object")):
        raise TypeError(f"Tensors hold only numbers, not {name!r}. Use `StringLookup` or `TextVectorization`.")
    if name not in ITEMSIZE:
        raise TypeError(f"The dtype {name!r} is not supported. Use one of: {', '.join(ITEMSIZE)}.")
    return name


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # slow to import, and most programs never need it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype)


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def widened(dtype: str) -> str:
    """The type in which arithmetic on `dtype` is done before it is rounded."""
    return "float32" if dtype in HALF_PRECISION else dtype


def accumulator(dtype: str) -> str:
    """The type in which many values of `dtype` are summed."""
    if is_float(dtype):
        return widened(dtype)
    return "int64" if dtype in ("int64", "uint32") else "int32"


def promote(a: str, b: str) -> str:
    """The type of a result. Unlike NumPy's rule, an integer never widens a float."""
    if a == b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if is_float(a):
        return "float64" if "float64" in (a, b) else "float32"
    return np.promote_types(a, b).name


def reduction_identity(op: str, dtype: str) -> float:
    """What a `sum`, `prod`, `max` or `min` of no values gives."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if is_float(dtype):
        return -np.inf if op == "max" else np.inf
    return np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max


def as_bytes(dense: NDArray[Any]) -> NDArray[np.uint8]:
    """A flat byte view of a contiguous array."""
    return dense.reshape(-1).view(np.uint8)
