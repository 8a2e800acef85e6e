"""Ops that write at indices which may be computed in the step."""

import math
from typing import Any

from mirrored.graph import indexing
from mirrored.graph.elementwise import promote, where
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor
from mirrored.graph.updating import update_slice
from mirrored.ops.arithmetic import clip
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.integers import widen_integers


@operation
def segment_sum(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Tensor:
    """Sum the rows of `data` that have the same id in `segment_ids`, giving `num_segments` rows.

    `num_segments` is required, because a shape cannot depend on data. Rows whose id is out of range are left out.
    """
    x, ids = widen_integers(to_tensor(data)), cast(segment_ids, "int64")
    if ids.shape != x.shape[:1] or num_segments is None:
        raise ValueError(
            f"segment_sum needs `num_segments` and an id for each row of {x.shape}, "
            f"but got {num_segments} and ids of shape {ids.shape}."
        )
    ids = cast(where((ids >= 0) & (ids < num_segments), ids, num_segments), "int32")
    rows = reshape(x, (1, len(x), math.prod(x.shape[1:])))
    sums = indexing.scatter_add(rows, reshape(ids, (1, len(x))), num_segments + 1)
    return reshape(sums[:, :num_segments], (num_segments, *x.shape[1:]))


@operation
def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    """A copy of `inputs` with the block at `start_indices` replaced by `updates`. Starts are clamped to fit.

    In a loop, a carry whose old value is not needed afterwards is updated in place, so only the block is written.
    """
    x, block = promote(to_tensor(inputs), to_tensor(updates))
    if not x.ndim == block.ndim == len(start_indices) or any(a > b for a, b in zip(block.shape, x.shape, strict=True)):
        raise ValueError(f"slice_update needs a start for each axis, and {block.shape} must fit in {x.shape}.")
    axes = tuple(axis for axis in range(x.ndim) if block.shape[axis] < x.shape[axis])
    starts = [_fitted_start(to_tensor(start_indices[axis]), block.shape[axis], x.shape[axis]) for axis in axes]
    return update_slice(x, block, starts, axes)


def _fitted_start(start: Tensor, size: int, length: int) -> Tensor:
    if start.size != 1:
        raise ValueError(f"slice_update needs one number for each start, but got a tensor of shape {start.shape}.")
    start = reshape(cast(start, "int64"), ())
    return cast(clip(where(start < 0, start + length, start), 0, length - size), "int32")
