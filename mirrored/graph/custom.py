"""Overriding the gradient of a piece of the graph."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from mirrored.graph.shapes import axis_of, concatenate, slice_axis
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace, emit

Rule = Callable[..., Sequence[Tensor | None]]


def stop_gradient(x: Tensor) -> Tensor:
    return emit("stop_gradient", [x], (x.shape, x.dtype))


def with_gradient(outputs: Sequence[Tensor], inputs: Sequence[Tensor], rule: Rule) -> tuple[Tensor, ...]:
    """`outputs`, already computed from `inputs`, whose gradients `rule` turns into those of the inputs."""
    trace = current_trace()
    if trace is None or all(tensor.data is not None for tensor in inputs):
        return tuple(outputs)
    results = [(output.shape, output.dtype) for output in outputs]
    return trace.record("custom", [*outputs, *inputs], results, rule=rule).outputs


def split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    """Consecutive slices. Their gradient is one concatenation, not a sum of padded copies."""
    axis = axis_of(axis, x.ndim)
    parts = [slice_axis(x, axis, range(stop - n, stop)) for n, stop in zip(sizes, accumulate(sizes), strict=True)]
    return with_gradient(parts, [x], lambda *gradients: [concatenate(gradients, axis)])
