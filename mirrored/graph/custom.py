"""Overriding the gradient of a piece of the graph."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from mirrored.graph.elementwise import or_zeros
from mirrored.graph.primitive import Kind, Primitive, like_first
from mirrored.graph.shapes import axis_of, concatenate, slice_axis
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import current_trace, emit

Rule = Callable[..., Sequence[Tensor | None]]


def stop_gradient(x: Tensor) -> Tensor:
    return emit(STOP_GRADIENT, [x])


def with_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """`outputs`, already computed from `inputs`, with `rule` to turn their gradients into those of the inputs."""
    trace = current_trace()
    if trace is None or all(map(trace.is_constant, inputs)):
        return tuple(outputs)
    return trace.record(CUSTOM_GRADIENT, [*outputs, *inputs], count=len(outputs), rule=rule).outputs


def labelled(name: str, results: Sequence[Tensor], x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, ...]:
    """`results`, with a note for the compiler that they are the "softmax" or the "moments" of `x`."""
    trace = current_trace()
    if trace is None or not trace.recognizes or trace.is_constant(x):
        return tuple(results)
    return trace.record(LABEL, [*results, x], count=len(results), name=name, axes=axes).outputs


def split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    """Consecutive slices. Their gradient is one concatenation, not a sum of padded copies."""
    axis = axis_of(axis, x.ndim)
    parts = [slice_axis(x, axis, range(stop - n, stop)) for n, stop in zip(sizes, accumulate(sizes), strict=True)]
    return with_gradient(parts, [x], lambda *gradients: [concatenate(gradients, axis)])


def aliasing(sources: Sequence[Tensor], results: Sequence[Tensor]) -> list[Node]:
    """Nodes that define existing tensors as other names for the sources. The compiler removes them."""
    return [Node(STOP_GRADIENT, (x,), (y,)) for x, y in zip(sources, results, strict=True)]


def gradient_override(name: str, vjp: Rule) -> Primitive:
    """A primitive whose results are its first `count` operands, already computed, with `vjp` for their gradient."""
    return Primitive(
        name,
        Kind.ALIAS,
        infer=lambda *operands, count, **_: [(y.shape, y.dtype) for y in operands[:count]],
        evaluate=lambda *arrays, count, **_: arrays[:count],
        vjp=vjp,
        takes_huge_tensors=True,
    )


def _apply_rule(node: Node, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    given = [or_zeros(g, y) for y, g in zip(node.outputs, gradients, strict=True)]
    return [*[None] * len(given), *node.attrs["rule"](*given)]


STOP_GRADIENT = Primitive(
    "stop_gradient", Kind.ALIAS, like_first, lambda x: x, differentiable=False, takes_huge_tensors=True
)
# Its other operands are the tensors that `rule` gives gradients for.
CUSTOM_GRADIENT = gradient_override("custom_gradient", _apply_rule)
LABEL = gradient_override("label", lambda node, gradients, wanted: [*gradients, None])
