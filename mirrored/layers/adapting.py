"""Reading the data that a layer's `adapt` is given."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph.tensor import Array
from mirrored.layers.strings import holds_text

_CHUNK = 2**20  # elements in a chunk


def batches(data: Any, steps: int | None = None) -> Iterator[Any]:
    """Iterate over the inputs in `data`. An array, table or plain list is one batch; a dataset gives up to `steps`."""
    is_plain = isinstance(data, list) and all(map(np.isscalar, tree.flatten(data[:1])))
    if hasattr(data, "__array__") or is_plain or isinstance(data, str | bytes):
        data = [data]
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):  # a PyDataset need not know where it ends
        data = map(data.__getitem__, range(len(data)))
    for batch in islice(data, steps):
        has_array = isinstance(batch, tuple | list) and batch and hasattr(batch[0], "shape")
        has_labelled_text = isinstance(batch, tuple) and holds_text(batch[:1]) and not all(map(holds_text, batch))
        yield batch[0] if has_array or has_labelled_text else batch


def pieces(data: Any, dtype: str, steps: int | None = None) -> Iterator[Array]:
    """Iterate over `batches` in non-empty chunks of rows, cast to `dtype`, to bound the memory of the copies."""
    for batch in batches(data, steps):
        array = np.atleast_1d(batch)
        rows = max(_CHUNK // max(math.prod(array.shape[1:]), 1), 1)
        yield from (_numbers(array[start : start + rows], dtype) for start in range(0, len(array), rows))


def _numbers(array: Array, dtype: str) -> Array:
    try:
        with np.errstate(invalid="raise"):
            return array.astype(dtype)
    except (ValueError, TypeError, FloatingPointError) as error:
        raise ValueError(
            f"`adapt` needs numbers that fit {dtype} ({error}). Fill in what is missing, and encode text first, "
            "for instance with `StringLookup`."
        ) from None
