"""Bare ops in a functional graph, as Keras's files have them.

There an op is a class: its options are the config, and its tensors are the arguments of the call.
"""

import inspect
from typing import Any

import numpy as np

from mirrored.layers.layer import layer_class
from mirrored.layers.symbolic import symbols
from mirrored.naming import snake_case
from mirrored.ops.dispatch import OPERATIONS
from mirrored.serialization import find_custom

Config = dict[str, Any]

MODULE = "keras.src.ops"
_CLASSES = {"abs": "Absolute", "batch_normalization": "BatchNorm"}
_FUNCTIONS = {name: function for function, name in _CLASSES.items()} | {"TrueDivide": "divide"}
_OPERANDS = frozenset(
    {"x", "x1", "x2", "xs", "variable", "inputs", "images", "operands", "condition", "key", "indices"}
    | {"start_indices", "fill_value", "constant_values", "rtol", "atol", "target", "output", "mean", "variance"}
    | {"offset", "scale", "query", "value", "bias", "mask", "kernel", "depthwise_kernel", "pointwise_kernel"}
)


def class_name(function: str) -> str:
    return _CLASSES.get(function) or function.title().replace("_", "")


def function_of(entry: Config) -> str | None:
    """The op that an entry of a graph stands for, or None if it is a layer."""
    name, config = entry["class_name"], entry["config"]
    function = _FUNCTIONS.get(name) or snake_case(name)
    if "module" in entry:
        return function if str(entry["module"]).startswith(MODULE) else None
    if function not in OPERATIONS or "trainable" in config or find_custom(name):
        return None
    # A `.h5` from Keras names no modules, and `Add` is both. The layers take a list.
    takes_list = any(isinstance(node["args"][0], list) for node in entry["inbound_nodes"] if node["args"])
    return None if layer_class(name) and (takes_list or "target_shape" in config) else function


def split(function: str, args: tuple[Any, ...], kwargs: Config) -> tuple[Config, list[Any], Config]:
    """The arguments of a call as options, then positional and named operands."""
    bound = inspect.signature(OPERATIONS[function]).bind(*args, **kwargs)
    bound.apply_defaults()
    options, operands, named = {}, [], {}
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            operands += value
        elif kind is inspect.Parameter.VAR_KEYWORD:
            options.update(value)
        elif function == "get_item" and name == "key":
            operands.append(_index(value, len(operands[0].shape)))
        elif name in _OPERANDS:
            operands.append(value)
        elif symbols(value):
            named[name] = value
        else:
            options[name] = value
    return options, operands, named


def _index(key: Any, rank: int) -> Any:
    """An index in a form that survives a file, where lists stand for tuples and Keras cannot read `...` from `.h5`."""
    if isinstance(key, list):
        return np.asarray(key)
    if not isinstance(key, tuple) or not all(k is ... or isinstance(k, int | slice | None) for k in key):
        return key
    whole = [slice(None)] * (rank - sum(k is not None and k is not ... for k in key))
    return tuple(part for k in key for part in (whole if k is ... else [k]))


def join(function: str, options: Config, operands: list[Any], named: Config) -> tuple[list[Any], Config]:
    """The inverse of `split`."""
    parameters = inspect.signature(OPERATIONS[function]).parameters
    kwargs = {key: _tuples(value) for key, value in options.items() if key in parameters or value} | named
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        return [kwargs.pop("subscripts"), *operands] if "subscripts" in kwargs else operands, kwargs
    if function == "get_item":
        operands = [operands[0], *(tuple(key) if isinstance(key, list) else key for key in operands[1:])]
    names = [name for name in parameters if name in _OPERANDS]
    if names[: len(operands)] == list(parameters)[: len(operands)] or len(operands) > len(names):
        return operands, kwargs
    return [], dict(zip(names, operands, strict=False)) | kwargs


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
