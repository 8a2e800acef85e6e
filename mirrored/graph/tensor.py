"""Tensors, and the nodes of the graph that computes them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mirrored.devices.copying import to_host
from mirrored.graph import dtypes
from mirrored.graph.operators import Operators
from mirrored.graph.primitive import Primitive

Array = NDArray[Any]
Shape = tuple[int, ...]


class NoValueError(TypeError):
    """Python has asked for the value of a tensor that is only being traced."""


class Tensor(Operators):
    """An immutable array with a static `shape` and a `dtype`, which is a name such as "float32".

    Ops and layers return tensors. Outside a compiled step a tensor has values, which `numpy()` returns. While a step is
    traced it has none (`data` is None), and stands for what the step will compute.

    It has Python's arithmetic operators and NumPy's indexing. `==` compares elements, so keep tensors in sets and
    dicts, and never search a list for one.

    ```pycon
    >>> x = ops.convert_to_tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> (2 * x).sum(axis=0).tolist()
    [8.0, 12.0]

    ```
    """

    mask: Tensor | None = None  # set by layers: which time steps count
    logits: tuple[str, Tensor] | None = None  # set by "softmax" and "sigmoid": their name and input
    scope = ""  # the layer that it was computed for, to label profiles

    def __init__(self, shape: Shape, dtype: str, data: Array | None = None, origin: object = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.data = data
        self.origin = origin  # identifies the trace that it belongs to
        self.node: Node | None = None  # what computed it, as traced

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self.size * dtypes.ITEMSIZE[self.dtype]

    def numpy(self) -> Array:
        """A copy of the values, as a NumPy array. If they are on a GPU, this waits for them."""
        return np.array(self._known())

    def item(self, *index: int) -> Any:
        """One element as a Python number: the only one, or the one at `index`."""
        return self._known().item(*index)

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return self._known().tolist()

    @property
    def _keras_mask(self) -> Tensor | None:
        """Keras's name for `mask`, which its guides read and set."""
        return self.mask

    @_keras_mask.setter
    def _keras_mask(self, mask: Any) -> None:
        self.mask = None if mask is None else as_tensor(mask).astype("bool")

    def _known(self) -> Array:
        if self.data is None:
            raise NoValueError(
                f"{self!r} has no value yet: the step is traced once and then replayed without Python. "
                "Write `ops.where(condition, a, b)` in place of `if`, and `mirrored.ops` in place of NumPy or `tf.*`. "
                "To see values, use `mirrored.debug.print`, or compile with `run_eagerly=True`."
            )
        return self.data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._known(), dtype=dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._known().__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """Export a copy, since the values may be a variable's own. `copy=False` gives a read-only view."""
        values = self._known().view() if options.get("copy") is False else self.numpy()
        values.flags.writeable = values.flags.owndata
        return values.__dlpack__(**options)

    def __bool__(self) -> bool:
        return bool(self._known())

    def __float__(self) -> float:
        return float(self._known().item())

    def __int__(self) -> int:
        return int(self._known().item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __index__(self) -> int:
        return self._known().__index__()

    def __format__(self, spec: str) -> str:
        return format(self._known(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if self.data is None:
            return f"<traced Tensor shape={self.shape} dtype={self.dtype}>"
        return f"Tensor({np.array2string(self.data, separator=', ', prefix='Tensor(')}, dtype={self.dtype})"


@dataclass(eq=False, slots=True)
class Node:
    """One application of a primitive: its operands, its results and its static attributes."""

    op: Primitive
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    output: Tensor = field(init=False, repr=False)  # the first result, stored since passes ask for it so often

    def __post_init__(self) -> None:
        if self.outputs:
            self.output = self.outputs[0]

    @staticmethod
    def of(op: Primitive, inputs: Iterable[Tensor], **attrs: Any) -> Node:
        """A node with new tensors for its results, whose shapes and dtypes come from the primitive's shape rule."""
        operands = tuple(inputs)
        outputs = tuple(Tensor(*spec) for spec in op.result_specs(operands, attrs))
        for output in outputs:
            output.scope = operands[0].scope if operands else ""
        return Node(op, operands, outputs, attrs)


def unlink(nodes: Iterable[Node]) -> None:
    """Make the results of these nodes forget them. With no cycle left, dropping a graph frees it at once."""
    for node in nodes:
        for output in node.outputs:
            output.node = None


def constant(value: Any, dtype: str | None = None) -> Tensor:
    """A known tensor with its own copy of `value`. Floats default to float32 and Python's ints to int32."""
    array = np.asarray(to_host(value))
    dtype = dtype or _default_dtype(array, typed=hasattr(value, "dtype"))
    with np.errstate(over="ignore"):
        return Tensor(array.shape, dtype, array.astype(dtypes.to_numpy(dtype)))


def _default_dtype(array: Array, typed: bool) -> str:
    if array.dtype.kind in "OUSMm":
        raise TypeError(f"A tensor holds numbers, but got {array.dtype.name} values: {str(array)[:60]}")
    if array.dtype.name == "int64" and not typed and np.all(np.abs(array) < 2**31):
        return "int32"
    return dtypes.standardize({"float64": "float32", "uint64": "int64"}.get(array.dtype.name, array.dtype))


def as_tensor(value: Any) -> Tensor:
    """`value` as a tensor. Variables, and whatever else has `__tensor__`, convert themselves."""
    if isinstance(value, Tensor):
        return value
    return value.__tensor__() if hasattr(value, "__tensor__") else constant(value)
