"""Primitives that move elements without changing them."""

import math
import operator
from collections.abc import Sequence

from mirrored.graph.elementwise import promote
from mirrored.graph.tensor import Shape, Tensor
from mirrored.graph.trace import emit


def axis_of(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"Axis {axis} is out of range for a tensor with {ndim} axes.")
    return operator.index(axis) % ndim


def axes_of(axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Sorted and counted from the front. None means all."""
    if axes is None:
        return tuple(range(ndim))
    return tuple(sorted({axis_of(a, ndim) for a in (axes if isinstance(axes, Sequence) else [axes])}))


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    new = tuple(operator.index(size) for size in shape)
    known = math.prod(size for size in new if size != -1)
    if new.count(-1) == 1 and known and x.size % known == 0:
        new = replaced(new, new.index(-1), x.size // known)
    if math.prod(new) != x.size or min(new, default=0) < 0:
        raise ValueError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(shape)}.")
    return x if new == x.shape else emit("reshape", [x], (new, x.dtype), shape=new)


def identity(x: Tensor) -> Tensor:
    """The same values as a new tensor, which can carry a mask of its own."""
    return emit("reshape", [x], (x.shape, x.dtype), shape=x.shape)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(axis_of(axis, x.ndim) for axis in order)
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"{tuple(order)} is not an order of the axes of a tensor of shape {x.shape}.")
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else emit("transpose", [x], (shape, x.dtype), order=axes)


def _unless_whole(picked: range, size: int) -> range | None:
    """An axis that is left whole has no size in the node, so replicas can split it."""
    return None if picked == range(size) else picked or range(0)


def slice_(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at one range of indices along each axis."""
    picked = tuple(_unless_whole(r, size) for r, size in zip(ranges, x.shape, strict=True))
    if all(r is None for r in picked):
        return x
    return emit("slice", [x], (tuple(map(len, ranges)), x.dtype), ranges=picked)


def slice_axis(x: Tensor, axis: int, picked: range) -> Tensor:
    return slice_(x, [picked if i == axis else range(size) for i, size in enumerate(x.shape)])


def pad(x: Tensor, shape: Shape, ranges: Sequence[range], value: float = 0) -> Tensor:
    """The inverse of `slice_`: a tensor of `shape` with `x` at `ranges` and `value` elsewhere."""
    picked = [_unless_whole(r, size) for r, size in zip(ranges, shape, strict=True)]
    places = tuple(None if r is None else (r, size) for r, size in zip(picked, shape, strict=True))
    return emit("pad", [x], (shape, x.dtype), places=places, value=value) if any(places) else x


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not parts:
        raise ValueError("concatenate needs at least one tensor.")
    parts = promote(*parts)
    axis = axis_of(axis, parts[0].ndim)
    if len({(part.ndim, replaced(part.shape, axis, 0)) for part in parts}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"concatenate needs shapes that differ only along axis {axis}, but got {shapes}.")
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else emit("concatenate", parts, (shape, parts[0].dtype), axis=axis)
