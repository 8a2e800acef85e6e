"""The tensors of the functional API, which have a shape and a history but no values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import numpy as np

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.graph.operators import Operators
from mirrored.layers.strings import STRING, is_string_dtype
from mirrored.layers.tracking import clock
from mirrored.ops.dispatch import OPERATIONS

PartialShape = tuple[int | None, ...]


class KerasTensor(Operators):
    """A symbolic tensor: a shape and a dtype with no values, from which a functional model is built.

    `Input` and calls to layers return these. None in the shape means any size.
    """

    __array_priority__ = 200
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to us
    # Wraps an op in a layer. Layers are defined in terms of this class, so the package sets it once they exist.
    _as_layer: ClassVar[Callable[[Callable[..., Any]], Any]]

    def __init__(self, shape: Sequence[int | None], dtype: Any = "float32", name: str | None = None) -> None:
        self.shape: PartialShape = as_shape(shape)
        self.dtype = STRING if is_string_dtype(dtype) else dtypes.standardize(dtype)
        self.name = name or "keras_tensor"
        self.node: LayerCall | None = None
        self.mask: KerasTensor | None = None  # the shape of the mask that it will carry

    @property
    def ndim(self) -> int:
        """The number of axes, including the batch axis."""
        return len(self.shape)

    @property
    def _keras_mask(self) -> KerasTensor | None:
        return self.mask

    def reshape(self, *shape: Any, newshape: Sequence[int] | None = None) -> KerasTensor:
        return super().reshape(*shape if newshape is None else [newshape])

    def squeeze(self, axis: int | None = None) -> KerasTensor:
        """Remove `axis`, which must have size 1, or all axes of size 1."""
        return self._operate("squeeze", self, axis)

    def __symbolic_call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return KerasTensor._as_layer(function)(*args, **kwargs)

    def _operate(self, op: str, *operands: Any) -> Any:
        return self.__symbolic_call__(OPERATIONS[op], operands, {})

    def _has_no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is symbolic and has no value. Pass it to `mirrored.layers` and to `mirrored.ops`, not to "
            "Keras's, NumPy or `tf.*`, or move this code into the `call` of a layer."
        )

    __array__ = __bool__ = __float__ = __int__ = __tensor__ = _has_no_value

    def __iter__(self) -> Iterator[KerasTensor]:
        self._has_no_value()

    def __repr__(self) -> str:
        return f"<KerasTensor shape={self.shape} dtype={self.dtype} name={self.name!r}>"


@dataclass(eq=False)
class LayerCall:
    """One symbolic call to a layer: a node of the functional graph."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any
    time: int = field(default_factory=lambda: next(clock))

    def __post_init__(self) -> None:
        # The caller may go on changing its lists, as in `skips.append(Concatenate()(skips))`.
        self.args, self.kwargs, self.outputs = tree.map_structure(
            lambda leaf: leaf, (self.args, self.kwargs, self.outputs)
        )
        for tensor in symbols(self.outputs):
            tensor.node, tensor.name = self, self.layer.name

    @property
    def inputs(self) -> list[KerasTensor]:
        return symbols((self.args, self.kwargs))


def symbols(nest: Any) -> list[KerasTensor]:
    return [leaf for leaf in tree.flatten(nest) if isinstance(leaf, KerasTensor)]


def is_shape(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and is_shape(value.tolist())
    return isinstance(value, list | tuple) and all(s is None or hasattr(s, "__index__") for s in value)


def as_shape(sizes: Iterable[Any]) -> PartialShape:
    """A shape tuple, with Python's integers in place of NumPy's."""
    return tuple(None if size is None else int(size) for size in sizes)


def map_shapes(function: Callable[[PartialShape], Any], nest: Any) -> Any:
    """`tree.map_structure` for a nest whose leaves are shapes."""
    if is_shape(nest):
        return function(as_shape(nest))
    if isinstance(nest, dict):
        return {key: map_shapes(function, item) for key, item in nest.items()}
    return [map_shapes(function, item) for item in nest] if isinstance(nest, list | tuple) else nest
