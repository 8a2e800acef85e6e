"""The arguments of one call to a layer."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.graph.elementwise import cast
from mirrored.graph.tensor import Tensor, as_tensor, constant
from mirrored.layers.strings import Text, holds_text


@lru_cache(maxsize=1024)
def parameters(method: Callable[..., Any]) -> dict[str, Any]:
    """The named parameters after `self`, each with its default or None."""
    return {
        p.name: None if p.default is p.empty else p.default
        for p in list(inspect.signature(method).parameters.values())[1:]
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


class Arguments:
    """The arguments of a layer's `call`, accessible by name whether they were passed by position or keyword."""

    def __init__(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.defaults = parameters(call)
        self.args, self.kwargs = list(args), dict(kwargs)
        self._positions = dict(zip(self.defaults, range(len(args)), strict=False))

    def __getitem__(self, name: str) -> Any:
        return self.args[self._positions[name]] if name in self._positions else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._positions:
            self.args[self._positions[name]] = value
        else:
            self.kwargs[name] = value

    @property
    def first(self) -> Any:
        """The layer's inputs."""
        return self.args[0] if self.args else self[next(iter(self.defaults), "")]

    def convert(self, keeps_float64: Callable[[], bool]) -> None:
        """Turn arrays into tensors. float64 becomes float32, unless `keeps_float64()`."""
        if isinstance(self.first, list) and self.args and _all_numbers(self.first):
            numbers = np.asarray(self.first)
            self.args[0] = numbers if numbers.dtype == "float64" else constant(self.first)
        self._map(lambda leaf: _converted(leaf, keeps_float64))

    def float_dtypes(self) -> set[str]:
        return {leaf.dtype for leaf in tree.flatten((self.args, self.kwargs)) if _is_float(leaf)}

    def cast(self, sources: set[str], dtype: str) -> None:
        """Cast the float tensors whose dtype is in `sources` to `dtype`."""
        self._map(lambda leaf: recast(leaf, dtype) if _is_float(leaf) and leaf.dtype in sources else leaf)

    def _map(self, function: Callable[[Any], Any]) -> None:
        self.args, self.kwargs = tree.map_structure(function, (self.args, self.kwargs))

    def shapes_for(self, build: Callable[..., Any], shape_of: Callable[[Any], Any]) -> dict[str, Any]:
        """The arguments of `build`: `<name>_shape` is the shape of the argument `<name>`."""
        shapes = {}
        for position, parameter in enumerate(parameters(build)):
            name = parameter.removesuffix("_shape")
            value = self[name] if name in self.defaults else None if position else self.first
            if value is not None:
                shapes[parameter] = tree.map_structure(shape_of, value)
        return shapes


def _all_numbers(nest: Any) -> bool:
    leaves = tree.flatten(nest)
    return bool(leaves) and all(isinstance(leaf, int | float | np.number) for leaf in leaves)


def _converted(leaf: Any, keeps_float64: Callable[[], bool]) -> Any:
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__cuda_array_interface__")
    if not is_array or isinstance(leaf, Tensor | Text | np.generic):
        return leaf
    if holds_text(leaf):
        return Text.of(leaf)
    dtypes_of_columns = leaf.dtypes if hasattr(leaf, "iloc") and leaf.ndim == 2 else [getattr(leaf, "dtype", None)]
    if any(dtype == "float64" for dtype in dtypes_of_columns) and keeps_float64():
        return cast(leaf, "float64")
    return as_tensor(leaf)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and dtypes.is_float(leaf.dtype)


def recast(x: Tensor, dtype: str) -> Tensor:
    """A cast that keeps the mask and the logits."""
    result = cast(x, dtype)
    result.mask, result.logits = x.mask, x.logits
    return result
