"""Ops that rearrange, join, cut and pick elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mirrored.graph import custom, indexing, shapes
from mirrored.graph.elementwise import broadcast
from mirrored.graph.reductions import Axes
from mirrored.graph.shapes import axes_of, axis_of, replaced, slice_axis
from mirrored.graph.tables import table, wants_shapes_only
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import to_ints, to_tensor
from mirrored.ops.dispatch import operation

_MOST_PARTS = 100_000
_PAD_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def _along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and its axis, made non-negative. As in NumPy, None flattens the tensor."""
    x = to_tensor(x)
    return (shapes.reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.ndim))


@operation
def reshape(x: Any, newshape: Any) -> Tensor:
    """`x` with the shape `newshape`, in which one size may be -1 to have it inferred."""
    return shapes.reshape(to_tensor(x), to_ints(newshape))


@operation
def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `axes`, or reversed."""
    x = to_tensor(x)
    return shapes.transpose(x, range(x.ndim)[::-1] if axes is None else axes)


@operation
def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with `axis1` and `axis2` exchanged."""
    x = to_tensor(x)
    a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return shapes.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@operation
def moveaxis(x: Any, source: Any, destination: Any) -> Tensor:
    """Move the axis or axes `source` to `destination`. The others keep their order."""
    x = to_tensor(x)
    sources, places = ([axis_of(axis, x.ndim) for axis in to_ints(axes)] for axes in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis needs a destination for each source, but got {source} and {destination}.")
    moved, others = dict(zip(places, sources, strict=True)), (a for a in range(x.ndim) if a not in sources)
    return shapes.transpose(x, [moved[place] if place in moved else next(others) for place in range(x.ndim)])


@operation
def expand_dims(x: Any, axis: Any) -> Tensor:
    """Insert an axis of size 1 at `axis`, or at each of several."""
    x = to_tensor(x)
    ndim, sizes = x.ndim + len(to_ints(axis)), iter(x.shape)
    return shapes.reshape(x, [1 if a in axes_of(axis, ndim) else next(sizes) for a in range(ndim)])


@operation
def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """Remove the given axes of size 1, or all of them."""
    x = to_tensor(x)
    axes = axes_of(axis, x.ndim)
    if axis is not None and any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"squeeze removes only axes of size 1, but got axis {axis} of shape {x.shape}.")
    return shapes.reshape(x, [size for a, size in enumerate(x.shape) if size != 1 or a not in axes])


@operation
def broadcast_to(x: Any, shape: Any) -> Tensor:
    """Broadcast `x` to `shape`."""
    return broadcast(to_tensor(x), to_ints(shape))


@operation
def concatenate(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors along an existing `axis`. Their other sizes must match."""
    return shapes.concatenate([to_tensor(x) for x in xs], axis)


@operation
def stack(x: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new `axis`."""
    return shapes.concatenate([expand_dims(part, axis) for part in x], axis)


@operation
def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    """The slices along `axis`, each without that axis."""
    x, axis = _along(x, axis)
    if num not in (None, x.shape[axis]):
        raise ValueError(f"unstack was told num={num}, but axis {axis} of shape {x.shape} has another size.")
    return [squeeze(part, axis) for part in custom.split(x, _equal_sizes(1, x.shape[axis]), axis)]


def _equal_sizes(size: int, count: int) -> list[int]:
    if count > _MOST_PARTS and wants_shapes_only():
        raise ValueError(f"A model may split a tensor into at most {_MOST_PARTS:,} parts, but this makes {count:,}.")
    return [size] * count


@operation
def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Split `x` along `axis` into that many equal parts, or at those indices."""
    x, axis = _along(x, axis)
    length = x.shape[axis]
    if np.ndim(indices_or_sections):
        sizes = np.diff([0, *(len(range(length)[:cut]) for cut in indices_or_sections), length]).tolist()
    else:
        sizes = _equal_sizes(length // max(indices_or_sections, 1), indices_or_sections)
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(
            f"split needs a count that divides the size {length}, or indices in increasing order, "
            f"but got {indices_or_sections}."
        )
    return list(custom.split(x, sizes, axis))


@operation
def tile(x: Any, repeats: Any) -> Tensor:
    """Repeat the whole of `x`, `repeats[i]` times along axis `i`."""
    x, counts = to_tensor(x), to_ints(repeats)
    sizes, counts = (1,) * (len(counts) - x.ndim) + x.shape, (1,) * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, sizes, strict=True))
    spaced = shapes.reshape(x, [n for size in sizes for n in (1, size)])
    copies = broadcast(spaced, tuple(n for pair in pairs for n in pair))
    return shapes.reshape(copies, [count * size for count, size in pairs])


@operation
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Repeat each element along `axis`, or of the flattened tensor. `repeats` is one count, or one for each element."""
    x, axis = _along(x, axis)
    counts = to_ints(repeats)
    if len(counts) != 1:
        sources = table((sum(counts),), "int64", lambda: np.repeat(np.arange(x.shape[axis]), counts))
        return indexing.take(x, sources, axis, checked=True)
    spaced = expand_dims(x, axis + 1)
    copies = broadcast(spaced, replaced(spaced.shape, axis + 1, counts[0]))
    return shapes.reshape(copies, replaced(x.shape, axis, x.shape[axis] * counts[0]))


@operation
def flip(x: Any, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along `axis`, or along all axes."""
    x = to_tensor(x)
    axes = axes_of(axis, x.ndim)
    return shapes.slice_(x, [range(size)[:: -1 if a in axes else 1] for a, size in enumerate(x.shape)])


@operation
def roll(x: Any, shift: Any, axis: Axes = None) -> Tensor:
    """Shift elements by `shift` along `axis`, wrapping around at the end. With no `axis`, shift them in flat order."""
    x = to_tensor(x)
    if axis is None:
        return shapes.reshape(roll(shapes.reshape(x, [x.size]), shift, 0), x.shape)
    for places, a in zip(*np.broadcast_arrays(to_ints(shift), to_ints(axis)), strict=True):
        if cut := -int(places) % max(x.shape[a], 1):
            x = concatenate(split(x, [cut], a)[::-1], a)
    return x


@operation
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    """Pad `x` by `pad_width`: a pair `(before, after)` for each axis, or one pair or number for all.

    `mode` is "constant" (the number `constant_values`, by default 0), "reflect", "symmetric", "edge" or "wrap".
    """
    x = to_tensor(x)
    if mode not in _PAD_MODES:
        raise ValueError(f"pad's mode must be one of {', '.join(_PAD_MODES)}, but got {mode!r}.")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"pad takes constant_values only in mode 'constant', but the mode is {mode!r}.")
    if np.shape(pad_width) not in ((), (1,), (2,), (1, 2), (x.ndim, 2)) or np.min(pad_width) < 0:
        raise ValueError(f"pad needs two widths of 0 or more for each axis of {x.shape}, not {pad_width}.")
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if mode == "constant":
        places = [range(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)]
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        return shapes.pad(x, shape, places, 0 if constant_values is None else np.asarray(constant_values).item())
    for axis, pair in enumerate(widths):
        if any(pair):
            x = indexing.take(x, _padded_positions(x.shape[axis], pair, mode), axis, checked=True)
    return x


def _padded_positions(size: int, widths: list[int], mode: Any) -> Tensor:
    return table((size + sum(widths),), "int64", lambda: np.pad(np.arange(size), widths, mode))


@operation
def slice(inputs: Any, start_indices: Any, shape: Sequence[int]) -> Tensor:
    """The block of `shape` at `start_indices`, which may be tensors. A size of -1 means to the end."""
    x = to_tensor(inputs)
    if not x.ndim == len(start_indices) == len(shape):
        raise ValueError(f"slice needs a start and a size for each axis of shape {x.shape}.")
    for axis, (start, size) in enumerate(zip(map(to_tensor, start_indices), to_ints(shape), strict=True)):
        if start.data is None and size >= 0:
            x = indexing.take(x, start + table((size,), "int32", partial(np.arange, size)), axis)
            continue
        picked = range(x.shape[axis])[int(start) :][: None if size == -1 else size]
        if size not in (-1, len(picked)):
            raise ValueError(f"{size} elements from {int(start)} do not fit in an axis of {x.shape[axis]}.")
        x = slice_axis(x, axis, picked)
    return x


@operation
def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The slices at `indices` along `axis`, or those elements of the flattened tensor.

    The axes of `indices` take the place of `axis` in the result.
    """
    x, axis = _along(x, axis)
    return indexing.take(x, to_tensor(indices), axis)


@operation
def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """Pick elements along `axis` by `indices` with as many axes as `x`, such as those from `argsort`."""
    x, axis = _along(x, axis)
    return indexing.take_along_axis(x, to_tensor(indices), axis)


@operation
def get_item(x: Any, key: Any) -> Tensor:
    """`x[key]`"""
    return indexing.get_item(x, key)


@operation
def ravel(x: Any) -> Tensor:
    """`x`, flattened to a vector."""
    return _along(x, None)[0]


@operation
def append(x1: Any, x2: Any, axis: int | None = None) -> Tensor:
    """Concatenate two tensors along `axis`, or flattened."""
    return concatenate([_along(x, axis)[0] for x in (x1, x2)], axis or 0)


@operation
def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    """The differences between neighbours along `axis`, taken `n` times."""
    x, axis = _along(a, axis)
    for _ in range(min(n, x.shape[axis])):
        x = slice_axis(x, axis, range(x.shape[axis])[1:]) - slice_axis(x, axis, range(x.shape[axis])[:-1])
    return x


@operation
def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal at `offset` of the matrices that `axis1` and `axis2` span, as the last axis of the result."""
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    (rows, columns), top, left = x.shape[-2:], max(-offset, 0), max(offset, 0)
    count = max(min(rows - top, columns - left), 0)
    cells = table((count,), "int64", lambda: np.arange(count)) * (columns + 1) + (top * columns + left)
    return indexing.take(shapes.reshape(x, (*x.shape[:-2], rows * columns)), cells, -1, checked=True)


@operation
def rot90(array: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Rotate by `k` times 90 degrees, from the first of the two `axes` towards the second."""
    x = to_tensor(array)
    if len(axes) != 2 or len(axes_of(axes, x.ndim)) != 2:
        raise ValueError(f"rot90 needs two different axes of shape {x.shape}, but got {axes}.")
    for _ in range(k % 4):
        x = swapaxes(flip(x, axes[1]), *axes)
    return x
