"""What users pass to `fit`, `evaluate` and `predict`, checked and turned into arrays of equal length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor


def pack_x_y_sample_weight(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """The argument of a step. Inputs alone stay bare, unless they would pass for (x, y)."""
    if y is None:
        return (x,) if isinstance(x, list | tuple) else x
    return (x, y) if sample_weight is None else (x, y, sample_weight)


@dataclass(frozen=True)
class Data:
    """`nest` is `(x,)`, `(x, y)` or `(x, y, sample_weight)`, with the user's own memory in its arrays."""

    nest: tuple[Any, ...]
    floats: str = "float32"  # what float64 arrays become on their way to the device

    @staticmethod
    def of(x: Any, y: Any = None, sample_weight: Any = None, floats: str = "float32") -> "Data":
        if x is None:
            raise ValueError("`x` is None. Pass an array, or a list or dict of arrays.")
        given = {"x": x, "y": y, "sample_weight": sample_weight}
        if y is None and sample_weight is not None:
            raise ValueError("`sample_weight` weighs the targets, but `y` is None.")
        parts = {name: _arrays(name, value) for name, value in given.items() if value is not None}
        lengths = {name: sorted({len(array) for array in tree.flatten(part)}) for name, part in parts.items()}
        if len({length for each in lengths.values() for length in each}) > 1:
            listed = "; ".join(f"`{name}` has {' and '.join(map(str, each))}" for name, each in lengths.items())
            raise ValueError(f"All arrays must have the same number of rows, but {listed}.")
        if lengths["x"] in ([], [0]):
            raise ValueError("`x` is empty: it has no rows.")
        return Data(tuple(parts.values()), floats)

    @property
    def arrays(self) -> list[Array]:
        return tree.flatten(self.nest)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def dtype(self, array: Array) -> str:
        """Data travel in their own dtype, so that bytes stay small and labels stay exact."""
        name = array.dtype.name
        return {"float64": self.floats, "uint64": "int64"}.get(name, name if name in dtypes.ITEMSIZE else self.floats)

    def specs(self, rows: int) -> Any:
        """The shapes and dtypes of a batch. Inputs alone are passed bare, unless they would pass for (x, y)."""
        specs = tree.map_structure(lambda array: Tensor((rows, *array.shape[1:]), self.dtype(array)), self.nest)
        return specs[0] if len(specs) == 1 and not isinstance(specs[0], list | tuple) else specs

    def split(self, validation_split: float) -> tuple["Data", "Data"]:
        """As in Keras, the last rows validate, whatever the shuffling."""
        if not 0 < validation_split < 1:
            raise ValueError(f"`validation_split` must be between 0 and 1, but got {validation_split!r}.")
        cut = math.floor(len(self) * (1 - validation_split))
        if not 0 < cut < len(self):
            raise ValueError(f"`validation_split={validation_split}` of {len(self)} rows leaves one part empty.")
        return self._rows(slice(cut)), self._rows(slice(cut, None))

    def _rows(self, rows: slice) -> "Data":
        return Data(tree.map_structure(lambda array: array[rows], self.nest), self.floats)

    def with_class_weight(self, class_weight: Mapping[int, float]) -> "Data":
        """Classes that are not listed weigh 1."""
        if len(self.nest) != 2 or len(tree.flatten(self.nest[1])) != 1:
            raise ValueError(
                "`class_weight` needs one array as `y`, and no `sample_weight`. Use `sample_weight` alone."
            )
        if not isinstance(class_weight, Mapping):
            raise TypeError(f"`class_weight` must be a dict from class to weight, but got {class_weight!r}.")
        (y,) = tree.flatten(self.nest[1])
        labels = y if y.ndim == 1 else y[..., 0] if y.shape[-1] == 1 else y.argmax(-1)
        classes, weights = np.round(labels.astype(np.float64)), np.ones(labels.shape, np.float32)
        for label, weight in class_weight.items():
            weights[classes == int(label)] = weight
        return Data((*self.nest, weights), self.floats)


def _is_plain(value: Any) -> bool:
    """Whether this is a number, or lists of them: one array, and not a nest of several."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, list | tuple) or np.isscalar(value)


def _arrays(name: str, value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, Mapping):
        return {key: _arrays(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_plain(value):
        items = [_arrays(f"{name}[{index}]", item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return _array(name, value)


def _array(name: str, value: Any) -> Array:
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
        raise TypeError(f"`{name}` must be an array with a row for each sample, but got a {type(value).__name__}.")
    try:
        array = np.asarray(value)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold numbers, in rows of one shape: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"`{name}` must hold real numbers, but has dtype {array.dtype}. Encode it as numbers first.")
    if not array.ndim:
        raise ValueError(f"`{name}` must have a row for each sample, but is a single number.")
    return array
