"""Primitives that move elements without changing them."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from mirrored.graph.elementwise import promote
from mirrored.graph.primitive import Kind, Labels, Primitive, Spec
from mirrored.graph.tensor import Array, Node, Shape, Tensor
from mirrored.graph.trace import emit, is_general

# In the attributes of `slice` and `pad`, None stands for an axis that is left whole.
_Ranges = Sequence[range | None]
_Places = Sequence[tuple[range, int] | None]  # where the operand lies along an axis, and the padded size

Splits = tuple[Shape, ...]  # for each axis, the sizes into which it is split


def axis_of(axis: int, ndim: int) -> int:
    """`axis` as a non-negative index. Raises if it is out of range."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"Axis {axis} is out of range for a tensor with {ndim} axes.")
    return operator.index(axis) % ndim


def axes_of(axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes as sorted, non-negative indices. None means all of them."""
    if axes is None:
        return tuple(range(ndim))
    return tuple(sorted({axis_of(a, ndim) for a in (axes if isinstance(axes, Sequence) else [axes])}))


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    """`shape`, with this size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` in a new shape, of which one size may be -1."""
    new, size = tuple(map(operator.index, shape)), x.size
    if new.count(-1) == 1 and (known := -math.prod(new)) and size % known == 0:
        new = replaced(new, new.index(-1), size // known)
    if math.prod(new) != size or min(new, default=0) < 0:
        raise ValueError(f"A tensor of shape {x.shape} cannot be reshaped to {tuple(shape)}.")
    return x if new == x.shape and not is_general() else emit(RESHAPE, [x], shape=new)


def identity(x: Tensor) -> Tensor:
    """The same values as a new tensor, which can carry a mask of its own."""
    return emit(RESHAPE, [x], shape=x.shape)


def reshaping(x: Tensor, result: Tensor) -> Node:
    """The node that defines an existing tensor as a reshape of `x`."""
    return Node(RESHAPE, (x,), (result,), {"shape": result.shape})


def barrier_attrs(x: Tensor) -> dict[str, Any]:
    """The attributes that make a reshape of `x` an optimization barrier."""
    return {"shape": x.shape, "barrier": True}


def is_barrier(node: Node) -> bool:
    """Whether the node is an optimization barrier: an identity across which no pass may merge or fuse work."""
    return "barrier" in node.attrs


@lru_cache(1024)
def splits_of(shape: Shape, finer: Shape) -> Splits | None:
    """The sizes, without 1s, that each axis splits into in `finer`. None if that merges axes, or is empty."""
    if 0 in shape:
        return None
    sizes, splits = (size for size in finer if size != 1), []
    for whole in shape:
        own: list[int] = []
        while math.prod(own) < whole:
            own.append(next(sizes))
        if math.prod(own) != whole:
            return None
        splits.append(tuple(own))
    return tuple(splits)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(axis_of(axis, x.ndim) for axis in order)
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"{tuple(order)} is not an order of the axes of a tensor of shape {x.shape}.")
    shape = tuple(x.shape[axis] for axis in axes)
    return emit(TRANSPOSE, [x], order=axes) if _moves_elements(x, axes) else reshape(x, shape)


def transposing(x: Tensor, order: Sequence[int], result: Tensor) -> Node:
    """The node that defines an existing tensor as a transpose of `x`."""
    if not _moves_elements(x, order):
        return reshaping(x, result)
    return Node(TRANSPOSE, (x,), (result,), {"order": tuple(order)})


def _moves_elements(x: Tensor, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if x.shape[axis] != 1]
    return moved != sorted(moved)


def _unless_whole(picked: range, size: int) -> range | None:
    """The range, or None if it is the whole axis. The node then holds no size for it, so replicas can split it."""
    return None if picked == range(size) else picked or range(0)


def slice_(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at one range of indices along each axis."""
    picked = tuple(_unless_whole(r, size) for r, size in zip(ranges, x.shape, strict=True))
    if all(r is None for r in picked) and not is_general():
        return x
    return emit(SLICE, [x], ranges=picked)


def slice_axis(x: Tensor, axis: int, picked: range) -> Tensor:
    return slice_(x, [picked if i == axis else range(size) for i, size in enumerate(x.shape)])


def pad(x: Tensor, shape: Shape, ranges: Sequence[range], value: float = 0) -> Tensor:
    """The inverse of `slice_`: a tensor of `shape` with `x` at `ranges` and `value` elsewhere."""
    picked = [_unless_whole(r, size) for r, size in zip(ranges, shape, strict=True)]
    places = tuple(None if r is None else (r, size) for r, size in zip(picked, shape, strict=True))
    return emit(PAD, [x], places=places, value=value) if any(places) or is_general() else x


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not parts:
        raise ValueError("concatenate needs at least one tensor.")
    parts = promote(*parts)
    axis = axis_of(axis, parts[0].ndim)
    if len({(part.ndim, replaced(part.shape, axis, 0)) for part in parts}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"concatenate needs shapes that differ only along axis {axis}, but got {shapes}.")
    return parts[0] if len(parts) == 1 else emit(CONCATENATE, parts, axis=axis)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Stack tensors of one shape along a new first axis."""
    return concatenate([reshape(part, (1, *part.shape)) for part in parts], 0)


def _as_index(ranges: _Ranges) -> tuple[slice, ...]:
    return tuple(slice(None) if r is None else slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)


def _whole_axes(changes: _Ranges | _Places) -> list[Labels]:
    return [[axis if change is None else None for axis, change in enumerate(changes)]] * 2


def _slice_spec(x: Tensor, ranges: _Ranges) -> Spec:
    return tuple(size if r is None else len(r) for r, size in zip(ranges, x.shape, strict=True)), x.dtype


def _slice_gradient(g: Tensor, y: Tensor, x: Tensor, ranges: _Ranges) -> list[Tensor]:
    return [pad(g, x.shape, [range(n) if r is None else r for r, n in zip(ranges, x.shape, strict=True)])]


def _padded_shape(shape: Shape, places: _Places) -> Shape:
    return tuple(size if place is None else place[1] for size, place in zip(shape, places, strict=True))


def _evaluate_pad(x: Array, places: _Places, value: float) -> Array:
    result = np.full(_padded_shape(x.shape, places), value, x.dtype)
    result[_as_index([place and place[0] for place in places])] = x
    return result


def _pad_gradient(g: Tensor, y: Tensor, x: Tensor, places: _Places, value: float) -> list[Tensor]:
    return [slice_(g, [place[0] if place else range(n) for place, n in zip(places, x.shape, strict=True)])]


def _concatenate_spec(*parts: Tensor, axis: int) -> Spec:
    return replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype


def _concatenate_gradient(g: Tensor, y: Tensor, *parts: Tensor, axis: int) -> list[Tensor]:
    sizes = [part.shape[axis] for part in parts]
    return [slice_axis(g, axis, range(stop - n, stop)) for n, stop in zip(sizes, accumulate(sizes), strict=True)]


# It has no axes of its own: the partitioner works out where the batch lies in the new shape.
RESHAPE = Primitive(
    "reshape",
    Kind.VIEW,
    infer=lambda x, shape, **_: (shape, x.dtype),
    evaluate=lambda x, shape, **_: x.reshape(shape),
    gradient=lambda g, y, x, **_: [reshape(g, x.shape)],
    rearranges=True,
    takes_huge_tensors=True,
)
TRANSPOSE = Primitive(
    "transpose",
    Kind.VIEW,
    infer=lambda x, order: (tuple(x.shape[axis] for axis in order), x.dtype),
    evaluate=lambda x, order: x.transpose(order),
    gradient=lambda g, y, x, order: [transpose(g, np.argsort(order).tolist())],
    axes=lambda x, y, order: [range(x.ndim), order],
    rearranges=True,
    takes_huge_tensors=True,
)
SLICE = Primitive(
    "slice",
    Kind.VIEW,
    infer=_slice_spec,
    evaluate=lambda x, ranges: x[_as_index(ranges)],
    gradient=_slice_gradient,
    axes=lambda x, y, ranges: _whole_axes(ranges),
    takes_huge_tensors=True,
)
PAD = Primitive(
    "pad",
    Kind.LIGHT,
    infer=lambda x, places, value: (_padded_shape(x.shape, places), x.dtype),
    evaluate=_evaluate_pad,
    gradient=_pad_gradient,
    axes=lambda x, y, places, value: _whole_axes(places),
    takes_huge_tensors=True,
)
CONCATENATE = Primitive(
    "concatenate",
    Kind.LIGHT,
    infer=_concatenate_spec,
    evaluate=lambda *parts, axis: np.concatenate(parts, axis),
    gradient=_concatenate_gradient,
    axes=lambda *tensors, axis: [[None if a == axis else a for a in range(x.ndim)] for x in tensors],
    takes_huge_tensors=True,
)
