"""Writing ONNX nodes, and keeping track of what each tensor and each size is called there."""

import copy
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from mirrored.exporting import formulas
from mirrored.exporting.formulas import Apply, Formula, Series, is_constant
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Node, Tensor


class NoFormulaError(ValueError):
    """A number depends on the sizes of the inputs in a way that was not recognized."""


def numpy_type(dtype: str) -> np.dtype[Any]:
    """16-bit floats are exported as float32, since runtimes have few kernels for them on the CPU."""
    return np.dtype(dtypes.widened(dtype))


def onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


class Builder:
    """Builds one ONNX graph, in which values are referred to by name.

    Our nodes and tensors are those of the first sample. `twins` maps each to its counterparts in all the samples.
    """

    def __init__(self, twins: dict[Any, list[Any]], reserved: Iterable[str]) -> None:
        self.twins = twins
        self.arrays: dict[str, Array] = {}  # the values that are known, which become the main graph's initializers
        self.periods: set[int] = {1}  # the divisors that formulas have used
        self._reserved, self._numbers = set(reserved), count()
        self._literals: dict[Any, str] = {}
        self.nodes: list[Any] = []
        self.names: dict[Tensor, str] = {}
        self._sizes: dict[Series, tuple[str, int]] = {}  # a value and an axis to read each from, the latest last
        self._evaluated: dict[Formula, str] = {}

    def nested(self) -> "Builder":
        """A builder for the body of a loop or a branch, which may use this graph's values."""
        inner = copy.copy(self)
        inner.nodes, inner.names = [], dict(self.names)
        inner._sizes, inner._evaluated = dict(self._sizes), dict(self._evaluated)
        return inner

    def new_name(self) -> str:
        return next(name for number in self._numbers if (name := f"t{number}") not in self._reserved)

    def add_many(self, op_type: str, inputs: Sequence[str], results: int, **attributes: Any) -> list[str]:
        outputs = [self.new_name() for _ in range(results)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op_type, inputs, 1, **attributes)[0]

    def constant(self, value: Any, dtype: str = "int64") -> str:
        array = np.asarray(value).astype(numpy_type(dtype), copy=False)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 16 else object()
        if key not in self._literals:
            self._literals[key] = name = self.new_name()
            self.arrays[name] = array
        return self._literals[key]

    def cast(self, name: str, source: str, target: str) -> str:
        if numpy_type(source) == numpy_type(target):
            return name
        known = self.arrays.get(name)
        return self.add("Cast", name, to=onnx_type(target)) if known is None else self.constant(known, target)

    def transposed(self, name: str, order: Sequence[int]) -> str:
        if (known := self.arrays.get(name)) is not None:
            return self.constant(known.transpose(order), known.dtype.name)
        return self.add("Transpose", name, perm=list(order))

    # Sizes

    def series(self, x: Tensor) -> list[Series]:
        """For each axis, its size in each sample."""
        return list(zip(*(twin.shape for twin in self.twins[x]), strict=True))

    def attribute(self, node: Node, name: str) -> list[Any]:
        """The value of a node's attribute in each sample."""
        return [twin.attrs[name] for twin in self.twins[node]]

    def define(self, x: Tensor, name: str) -> None:
        """Record a tensor's ONNX name. Formulas may now read its sizes, and prefer them to earlier tensors'."""
        self.names[x] = name
        for axis, series in reversed(list(enumerate(self.series(x)))):
            if not is_constant(series):
                self._sizes[series] = self._sizes.pop(series, (name, axis))

    @property
    def known_sizes(self) -> list[Series]:
        return list(reversed(self._sizes))

    def has_formula(self, series: Series) -> bool:
        return formulas.fit(series, self.known_sizes) is not None

    def size(self, values: Iterable[int]) -> str:
        """A vector of one int64, which has these values at the sample sizes."""
        series = tuple(map(int, values))
        if (formula := formulas.fit(series, self.known_sizes)) is None:
            raise NoFormulaError("a size")
        name = self.evaluate(formula)
        if not is_constant(series) and series not in self._sizes:  # later formulas may build on it
            self._sizes[series], self._evaluated[series] = (name, 0), name
        return name

    def evaluate(self, formula: Formula) -> str:
        if isinstance(formula, int):
            return self.constant([formula])
        if formula not in self._evaluated:
            if isinstance(formula, Apply):
                self.periods.add(formulas.period(formula))
                name = self.add(formula.op_type, self.evaluate(formula.left), self.evaluate(formula.right))
            else:
                source, axis = self._sizes[formula]
                name = self.add("Shape", source, start=axis, end=axis + 1)
            self._evaluated[formula] = name
        return self._evaluated[formula]

    def vector(self, entries: Iterable[Series]) -> str:
        """An int64 vector with a size for each entry."""
        return self.joined([self.size(series) for series in entries])

    def joined(self, parts: Sequence[str], dtype: str = "int64") -> str:
        if all(part in self.arrays for part in parts):
            return self.constant([self.arrays[part][0] for part in parts], dtype)
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=0)

    def value_info(self, name: str, x: Tensor, symbols: dict[Series, str] | None = None) -> Any:
        shape = [series[0] if is_constant(series) else (symbols or {}).get(series) for series in self.series(x)]
        return helper.make_tensor_value_info(name, onnx_type(x.dtype), shape)

    def initializers(self, nodes: Iterable[Any]) -> Iterable[Any]:
        """ONNX initializers for the constants that these nodes read."""
        used = set(_reads(nodes))
        return (numpy_helper.from_array(array, name) for name, array in self.arrays.items() if name in used)

    def bytes_used(self) -> int:
        return sum(self.arrays[name].nbytes for name in set(_reads(self.nodes)) & self.arrays.keys())


def _reads(nodes: Iterable[Any]) -> Iterable[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _reads(attribute.g.node)
