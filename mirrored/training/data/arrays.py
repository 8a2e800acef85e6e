"""What users pass to `fit`, `evaluate` and `predict`, checked and turned into arrays of equal length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.backends.base import Rows
from mirrored.backends.host_rows import copy_rows
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor
from mirrored.layers.ids import EXACT_UP_TO
from mirrored.layers.strings import STRING, holds_text, to_strings
from mirrored.training.data.conversion import column_names, to_rows
from mirrored.training.data.stored import Stored

NAMES = ("x", "y", "sample_weight")


def pack_x_y_sample_weight(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """Pack a batch as a step receives it: `x`, `(x, y)` or `(x, y, sample_weight)`.

    A list or tuple of inputs with no targets becomes `(x,)`, so that it is not mistaken for `(x, y)`.
    """
    if y is None:
        return (x,) if isinstance(x, list | tuple) else x
    return (x, y) if sample_weight is None else (x, y, sample_weight)


@dataclass(frozen=True)
class Field:
    """One array of the data, with its name and column names for error messages."""

    name: str
    values: Array | Stored
    dtype: str  # for the upload: its own if possible, so that uint8 stays small and labels stay exact
    columns: tuple[Any, ...] = ()

    def locate(self, rows: Rows) -> tuple[Array, Rows]:
        """An array in memory that holds these rows, and where in it they are."""
        return self.values.locate(rows) if isinstance(self.values, Stored) else (self.values, rows)

    def take(self, rows: Rows) -> Array:
        """Copy these rows, in the dtype that the device gets."""
        if self.dtype == STRING:
            return np.asarray(self.values)[rows]
        out = np.empty((len(rows), *self.values.shape[1:]), dtypes.to_numpy(self.dtype))
        copy_rows(out, *self.locate(rows))
        return out

    def refuse_wrapping(self) -> None:
        """Raise if a uint64 value is 2**63 or more. It is uploaded as int64, where it would turn negative."""
        values = self.values
        if isinstance(values, np.ndarray) and values.dtype.name == "uint64" and values.max(initial=0) >= 2**63:
            raise ValueError(f"`{self.name}` has {values.max()}, but the widest integers here are int64.")


@dataclass(frozen=True)
class Data:
    """Arrays of equal length. `nest` is `(x,)`, `(x, y)` or `(x, y, sample_weight)`, of Fields, with `()` for None."""

    nest: tuple[Any, ...]
    first_row: int = 0  # its offset in the user's arrays, for error messages
    batch: int | None = None  # its index, if it is a batch of an iterable

    @staticmethod
    def of(
        x: Any, y: Any = None, sample_weight: Any = None, floats: str = "float32", names: tuple[str, ...] = NAMES
    ) -> "Data":
        """Check and convert a user's arrays. float64 arrays are uploaded as the dtype `floats`."""
        if x is None:
            raise ValueError(f"`{names[0]}` is None. Pass an array, a list or dict of arrays, or a generator.")
        if y is None and sample_weight is not None:
            raise ValueError(f"`{names[2]}` weighs the targets, but `{names[1]}` is None.")
        given = zip(names, (x, y, sample_weight), strict=True)
        data = Data(tuple(_fields(name, value, floats) for name, value in given if value is not None))
        if len({len(field.values) for field in data.fields}) > 1:
            listed = "; ".join(f"`{field.name}` has {len(field.values)}" for field in data.fields[:12])
            raise ValueError(f"All arrays must have the same number of rows, but {listed}. Axis 0 counts the samples.")
        if not tree.flatten(data.nest[0]) or not len(data):
            raise ValueError(f"`{names[0]}` is empty: it has no rows. Check the filter or the path that gave it.")
        return data

    @property
    def fields(self) -> list[Field]:
        return tree.flatten(self.nest)

    def __len__(self) -> int:
        return len(self.fields[0].values)

    def specs(self, rows: int) -> Any:
        """The shapes and dtypes of a batch, as the argument of a step."""
        specs = tree.map_structure(lambda field: Tensor((rows, *field.values.shape[1:]), field.dtype), self.nest)
        return pack_x_y_sample_weight(*specs)

    def take(self, rows: Rows) -> Any:
        """A batch of arrays, as the argument of a step."""
        return pack_x_y_sample_weight(*tree.map_structure(lambda field: field.take(rows), self.nest))

    def split(self, validation_split: float) -> tuple["Data", "Data"]:
        """Split into training and validation data. As in Keras, the last rows validate, whatever the shuffling."""
        if not 0 < validation_split < 1:
            raise ValueError(f"`validation_split` must be between 0 and 1, but got {validation_split!r}.")
        cut = math.floor(len(self) * (1 - validation_split))
        if not 0 < cut < len(self):
            raise ValueError(f"`validation_split={validation_split}` of {len(self)} rows leaves one part empty.")
        return self._rows(slice(0, cut)), self._rows(slice(cut, None))

    def _rows(self, rows: slice) -> "Data":
        nest = tree.map_structure(lambda field: replace(field, values=field.values[rows]), self.nest)
        return Data(nest, self.first_row + rows.start)

    def with_exact_ids(self) -> "Data":
        return replace(self, nest=(tree.map_structure(with_exact_ids, self.nest[0]), *self.nest[1:]))


def with_exact_ids(field: Field) -> Field:
    """Keep a float64 input in float64 if it holds integers too large for float32 to represent exactly."""
    return replace(field, dtype="float64") if _has_large_floats(field.values) else field


def _has_large_floats(values: Array | Stored) -> bool:
    if values.dtype.name != "float64" or isinstance(values, Stored):  # a file is not worth reading twice
        return values.dtype.name == "float64"
    greatest, least = np.fmax.reduce(values, None, initial=0), np.fmin.reduce(values, None, initial=0)
    return max(greatest, -least) >= EXACT_UP_TO["float32"]


def with_nones(nest: Any) -> Any:
    """Turn each `()` in a nest back into None. It stood for None because it keeps the structure but has no leaves."""
    if isinstance(nest, dict):
        return {key: with_nones(item) for key, item in nest.items()}
    return (tree.rebuild(nest, map(with_nones, nest)) or None) if isinstance(nest, list | tuple) else nest


def is_plain(value: Any) -> bool:
    """Whether this is a number, or lists of them: one array, and not a nest of several."""
    while isinstance(value, list | tuple) and value:
        value = next((item for item in value if item is not None), None)
    return isinstance(value, list | tuple) or np.isscalar(value) or getattr(value, "shape", None) == ()


def _fields(name: str, value: Any, floats: str) -> Any:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return {key: _fields(f"{name}[{key!r}]", item, floats) for key, item in value.items()}
    if isinstance(value, list | tuple) and not is_plain(value):
        return tree.rebuild(value, (_fields(f"{name}[{index}]", item, floats) for index, item in enumerate(value)))
    if holds_text(value) and (strings := to_strings(f"`{name}`", value)).ndim:
        return Field(name, strings, STRING)
    return field_of(name, value, floats)


def field_of(name: str, value: Any, floats: str) -> Field:
    values = to_rows(name, value)
    own = values.dtype.name
    dtype = {"float64": floats, "uint64": "int64"}.get(own, own if own in dtypes.ITEMSIZE else floats)
    return Field(name, values, dtype, column_names(value))
