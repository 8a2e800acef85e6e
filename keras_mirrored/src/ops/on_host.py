"""Ops that NumPy computes outside any step: their shapes depend on their values, or they work on a float's bits."""

from typing import Any

import numpy as np
from keras.src.backend.common import standardize_dtype

from keras_mirrored.src.ops.promotion import floating, joint_dtype, known, operand
from keras_mirrored.src.tensors import cast, convert_to_tensor
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor


def nonzero(x: Any) -> tuple[Tensor, ...]:
    return tuple(cast(indices, "int32") for indices in np.nonzero(known(x, "nonzero")))


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """With `size`, the results that have an entry for each distinct value are cut or padded to it."""
    array = known(x, "unique")
    values, first, inverse, counts = np.unique(array, True, True, True, axis, equal_nan=False)
    if size is not None:
        lacking = max(size - len(counts), 0)
        widths = [(0, lacking * (a == (axis or 0) % values.ndim)) for a in range(values.ndim)]
        filler = np.take(values, [0], axis or 0) if fill_value is None and len(counts) else fill_value or 0
        values = np.where(np.pad(np.ones(values.shape, bool), widths), np.pad(values, widths), filler)
        values = np.take(values, np.arange(size), axis or 0)
        first, counts = np.append(first, first[:1].repeat(lacking))[:size], np.pad(counts, (0, lacking))[:size]
    asked = zip((first, inverse, counts), (return_index, return_inverse, return_counts), strict=True)
    extras = [cast(each, "int32") for each, is_wanted in asked if is_wanted]
    return (cast(values, array.dtype), *extras) if extras else cast(values, array.dtype)


def view(x: Any, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    dtype = x.dtype if dtype is None else dtypes.standardize(standardize_dtype(dtype))
    if not any(map(dtypes.is_float, (x.dtype, dtype))) and dtypes.ITEMSIZE[dtype] == dtypes.ITEMSIZE[x.dtype]:
        return cast(x, dtype)
    return x if dtype == x.dtype else cast(np.array(known(x, "view"), order="C").view(dtypes.to_numpy(dtype)), dtype)


def nextafter(x1: Any, x2: Any) -> Tensor:
    dtype = floating(joint_dtype(operand(x1), operand(x2)))
    return cast(np.nextafter(*(known(cast(x, dtype), "nextafter") for x in (x1, x2))), dtype)
