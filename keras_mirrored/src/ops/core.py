"""Conversion, control flow and gradients."""

from collections.abc import Callable
from typing import Any

from keras.src import tree as keras_tree

from keras_mirrored.src.ops.gradients import grad
from keras_mirrored.src.ops.promotion import adapted
from keras_mirrored.src.tensors import cast, convert_to_numpy, convert_to_tensor
from mirrored import ops
from mirrored.ops import associative_scan, cond, custom_gradient, fori_loop, is_tensor, map, scan, shape
from mirrored.ops.control import remat, switch, while_loop

__all__ = [
    "associative_scan", "cast", "cond", "convert_to_numpy", "convert_to_tensor", "custom_gradient", "fori_loop",
    "grad", "is_tensor", "map", "remat", "scan", "scatter", "scatter_update", "shape", "slice", "slice_update",
    "stop_gradient", "switch", "unstack", "vectorized_map", "while_loop",
]  # fmt: skip

scatter = adapted(ops.scatter, 2)
scatter_update = adapted(ops.scatter_update, 2)
slice = adapted(ops.slice)
slice_update = adapted(ops.slice_update)
unstack = adapted(ops.unstack)


def stop_gradient(variable: Any) -> Any:
    return keras_tree.map_structure(lambda x: ops.stop_gradient(convert_to_tensor(x)), variable)


def vectorized_map(function: Callable[[Any], Any], elements: Any) -> Any:
    """Apply `function` to each row of `elements`. It runs as a loop, and is not vectorized."""
    return map(function, keras_tree.map_structure(convert_to_tensor, elements))
