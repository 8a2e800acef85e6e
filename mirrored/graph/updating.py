"""Replacing a block of a tensor, at a place that the step computes.

It is a primitive so that a loop can write into its carry, such as a key-value cache, and touch only that block.
"""

from collections.abc import Sequence

from mirrored.graph.elementwise import apply, where
from mirrored.graph.indexing import take
from mirrored.graph.primitive import Kind, Labels, Primitive, like_first
from mirrored.graph.shapes import reshape
from mirrored.graph.tables import iota
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.graph.trace import current_trace, emit, is_general


def update_slice(x: Tensor, block: Tensor, starts: Sequence[Tensor], axes: tuple[int, ...]) -> Tensor:
    """`x` with `block` written at `starts`: an int32 for each of `axes`, from which the block must fit.

    Along the other axes, `block` is as long as `x`.
    """
    trace = current_trace()
    if trace is not None and trace.outer is not None and axes and block.size and not is_general():
        return emit(UPDATE_SLICE, [x, block, *starts], axes=axes)
    return _selected(x, block, *starts, axes=axes)[0]  # `x` would be copied anyway, and this fuses with its neighbours


def _selected(x: Tensor, block: Tensor, *starts: Tensor, axes: tuple[int, ...]) -> list[Tensor]:
    inside = constant(True)
    for axis, start in zip(axes, starts, strict=True):
        size, places = block.shape[axis], iota((x.shape[axis],), "int32") - start
        if size != 1:  # one slice just broadcasts
            nearest = apply("minimum", apply("maximum", places, constant(0)), constant(size - 1))
            block = take(block, nearest, axis, checked=True)
        inside = inside & reshape((places >= 0) & (places < size), (len(places), *[1] * (x.ndim - 1 - axis)))
    return [where(inside, block, x)]


def _evaluate(x: Array, block: Array, *starts: Array, axes: tuple[int, ...]) -> Array:
    y, places = x.copy(), [slice(None)] * x.ndim
    for axis, start in zip(axes, starts, strict=True):
        places[axis] = slice(start, start + block.shape[axis])
    y[tuple(places)] = block
    return y


def _axes(x: Tensor, *others: Tensor, axes: tuple[int, ...]) -> list[Labels]:
    labels = [None if axis in axes else axis for axis in range(x.ndim)]
    return [labels, labels, *[()] * len(axes), labels]


UPDATE_SLICE = Primitive(
    "update_slice",
    Kind.LIGHT,
    infer=like_first,
    evaluate=_evaluate,
    axes=_axes,
    decomposition=_selected,
    takes_huge_tensors=True,
)
