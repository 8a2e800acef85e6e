"""Giving our ops the result dtypes that Keras promises, which are JAX's."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from keras.src.backend.common import dtypes as keras_dtypes
from keras.src.backend.common import standardize_dtype
from keras.src.backend.common.standardization import standardize_data_format
from keras.src.backend.config import floatx

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops, tree
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor

Op = Callable[..., Any]
Rule = Callable[[str], str]  # from the operands' joint dtype to the result's


def same(dtype: str) -> str:
    return dtype


def floating(dtype: str) -> str:
    return dtype if dtypes.is_float(dtype) else floatx()


def numeric(dtype: str) -> str:
    return "int32" if dtype == "bool" else dtype


def summed(dtype: str) -> str:
    return {"uint8": "uint32", "uint16": "uint32", "bool": "int32", "int8": "int32", "int16": "int32"}.get(dtype, dtype)


def operand(x: Any) -> Any:
    """Convert to a tensor, but leave a Python number weakly typed, so that it takes the other operands' dtype."""
    return x if x is None or type(x) in (bool, int, float) else convert_to_tensor(x)


def joint_dtype(*operands: Any) -> str:
    """Keras's `result_type`, except that a tensor which was asked to have 64 bits keeps them."""
    given = [x.dtype if isinstance(x, Tensor) else type(x) for x in operands if x is not None]
    dtype = given[0] if len(set(given)) == 1 and isinstance(given[0], str) else keras_dtypes.result_type(*given)
    wide = "float64" if dtypes.is_float(dtype) else "int64"
    return wide if wide in given else dtype


def adapted(op: Op, count: int = 1, rule: Rule | None = None) -> Op:
    """Wrap `op` for Keras: convert its first `count` arguments to tensors, and cast its result as `rule` says.

    A `dtype` argument overrides the rule, and `data_format` defaults to Keras's setting.
    """
    names = list(inspect.signature(op).parameters)

    @wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = _with_keras_settings(dict(zip(names, args, strict=False)) | kwargs, names)
        operands = {name: operand(arguments[name]) for name in names[:count] if name in arguments}
        if rule is None:
            return op(**arguments | operands)
        dtype = arguments.get("dtype") or rule(joint_dtype(*operands.values()))
        if dtypes.is_float(dtype):
            operands = {name: _as_float(x, dtype, len(operands) == 1) for name, x in operands.items()}
        return tree.map_structure(lambda y: ops.cast(y, dtype), op(**arguments | operands))

    return call


def _as_float(x: Any, dtype: str, is_alone: bool) -> Any:
    """Prepare an operand of a float op. An integer tensor is cast only to float64: 16 bits might not hold it."""
    if isinstance(x, Tensor):
        return x if dtypes.is_float(x.dtype) or dtype != "float64" else ops.cast(x, dtype)
    return ops.cast(x, dtype) if is_alone else x


def _with_keras_settings(arguments: dict[str, Any], names: list[str]) -> dict[str, Any]:
    if "data_format" in names:
        arguments["data_format"] = standardize_data_format(arguments.get("data_format"))
    if arguments.get("dtype") is not None:
        arguments["dtype"] = standardize_dtype(arguments["dtype"])
    return arguments


def creating(op: Op) -> Op:
    """Wrap an op that creates a tensor, so that its `dtype` defaults to Keras's `floatx`."""
    names = list(inspect.signature(op).parameters)

    @wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        return op(**arguments | {"dtype": standardize_dtype(arguments.get("dtype"))})

    return call


def adapt_all(names: str, count: int = 1, rule: Rule | None = None, module: Any = ops) -> dict[str, Op]:
    """`adapted` versions of the ops in `module` that `names` lists, separated by spaces."""
    return {name: adapted(getattr(module, name), count, rule) for name in names.split()}


def known(x: Any, name: str) -> np.ndarray[Any, Any]:
    """The values of `x`, for the op `name` that only NumPy can compute. It raises inside a trace."""
    tensor = convert_to_tensor(x)
    if tensor.data is None:
        raise NotImplementedError(
            f"On the mirrored back end, `{name}` needs the values of its operands, so it cannot be part of a model "
            "or a step. Call it on the data before, or on the results after."
        )
    return tensor.data
