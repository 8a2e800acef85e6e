"""Arrays of strings. They never reach a device, so they can only be rearranged, or read by a layer on the host."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from mirrored import tree
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Array, Shape, Tensor, constant
from mirrored.ops.dispatch import OPERATIONS

STRING = "string"

_REARRANGING = ("expand_dims", "get_item", "reshape", "squeeze", "transpose")


def is_string_dtype(dtype: Any) -> bool:
    if isinstance(dtype, str):
        return dtype in (STRING, "str", "bytes", "object")
    return dtype in (str, bytes, object) or (isinstance(dtype, np.dtype) and dtype.kind in "OSTU")


def holds_text(value: Any) -> bool:
    """Whether this is a string, or an array, column or nested list whose first value that is not missing is one."""
    if isinstance(value, str | bytes):
        return True
    if hasattr(value, "iloc") and value.ndim == 2:
        return not value.empty and all(holds_text(column) for _, column in value.items())
    if isinstance(value, list | tuple):
        first = next((item for item in value if not _is_missing(item)), None)
        return isinstance(first, str | bytes | list | tuple) and holds_text(first)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind != "O":
        return kind in ("S", "T", "U")
    return holds_text(next((item for item in np.asarray(value, object).flat if not _is_missing(item)), None))


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and item != item) or type(item).__name__ == "NAType"


def to_strings(what: str, value: Any) -> Array:
    """An object array of `str` or `bytes`. NumPy's own strings would all be as wide as the longest."""
    array = np.asarray(value, object)
    if array.size and isinstance(array.flat[0], list | tuple):  # a column of lists
        array = np.asarray(array.tolist(), object)
    if not all(issubclass(kind, str | bytes) for kind in set(map(type, array.flat))):
        index, item = next((i, x) for i, x in np.ndenumerate(np.atleast_1d(array)) if not isinstance(x, str | bytes))
        if isinstance(item, list | tuple):
            raise ValueError(f'{what} must have rows of one shape, but they differ. Pad them with "".')
        if _is_missing(item):
            raise ValueError(f'{what} has a missing value in row {index[0]}. Fill it in, as with `fillna("")`.')
        raise ValueError(f"{what} must hold only strings, but row {index[0]} has {item!r:.60}.")
    return array


def separate_texts(value: Any, count: int) -> Any:
    """If a list or tuple holds several inputs, make each list of strings an array. `count` is how many, or 0."""
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], list | tuple):
        return value
    if not holds_text(value[0]) or (all(map(holds_text, value)) and not len(value) == count > 1):
        return value  # the rows of one array
    return tree.rebuild(value, (to_strings(f"Input {i}", x) if holds_text(x) else x for i, x in enumerate(value)))


class Text(Operators):
    """What a layer receives in place of a tensor of strings.

    Reshaping or indexing it acts on `places`, an integer tensor of the same shape. Outside a step, that holds indices
    into `strings`. In a step it is traced, which shows which elements of which input a layer reads.
    """

    __array_priority__ = 150
    dtype = STRING
    mask = None

    def __init__(self, places: Tensor, strings: Array | None = None, what: str = "The input") -> None:
        self.places, self._strings, self._what = places, strings, what

    @staticmethod
    def of(value: Any) -> "Text":
        strings = to_strings("The input", value)
        return Text(constant(np.arange(strings.size).reshape(strings.shape), "int64"), strings.ravel())

    @property
    def shape(self) -> Shape:
        return self.places.shape

    @property
    def ndim(self) -> int:
        return self.places.ndim

    @property
    def is_known(self) -> bool:
        return self._strings is not None

    def __len__(self) -> int:
        return len(self.places)

    def numpy(self) -> Array:
        if self._strings is None:
            self.refuse()
        return self._strings[self.places.numpy().ravel()].reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def refuse(self, advice: str = "Pass it through") -> NoReturn:
        raise ValueError(
            f"{self._what} must hold real numbers here, but has text. "
            f"{advice} `TextVectorization`, `StringLookup` or `Hashing` first."
        )

    def __tensor__(self) -> NoReturn:
        self.refuse()

    value = property(__tensor__)  # which `ops.cast` asks for

    def __symbolic_call__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> "Text":
        if function.__name__ not in _REARRANGING or not args or args[0] is not self:
            self.refuse()
        return Text(function(self.places, *args[1:], **kwargs), self._strings, self._what)

    def _operate(self, op: str, *operands: Any) -> Any:
        return self.__symbolic_call__(OPERATIONS[op], operands, {})

    def __repr__(self) -> str:
        return f"Text({self.numpy()})" if self.is_known else f"<traced Text shape={self.shape}>"
