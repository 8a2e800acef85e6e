"""Partial unrolling: several steps of a scan in each iteration, so that kernels fuse across the steps.

The end of one step and the start of the next are usually both elementwise, and only between iterations are carries
and stacked values ever copied. The size of the new body is bounded, so compiling takes as long for any length.
"""

from collections.abc import Sequence
from functools import partial

from mirrored.graph.control.scan import SCAN, Tensors, in_groups, scan
from mirrored.graph.control.unrolling import unrolled_scan
from mirrored.graph.shapes import concatenate, reshape, slice_axis
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor

_MOST_STEPS = 32
_MOST_NODES = 2048


def in_chunks(node: Node, makers: dict[Tensor, Node]) -> Sequence[Tensor] | None:
    """Partially unroll a scan: one scan over whole chunks of steps, and another for any steps that are left over."""
    if node.op is not SCAN or (steps := _steps_per_chunk(node.attrs["bodies"][0], node.attrs["length"])) == 1:
        return None
    length, order = node.attrs["length"], slice(None, None, -1 if node.attrs["reverse"] else 1)
    cut, carries, pieces = length - length % steps, list(node.inputs[: node.attrs["carries"]]), []
    for span in [span for span in (range(cut), range(cut, length)) if span][order]:
        carries, ys = _scan_over(node, carries, span, min(steps, len(span)))
        pieces.append(ys)
    return [*carries, *(concatenate(column[order], 0) for column in zip(*pieces, strict=True))]


def _steps_per_chunk(body: Subgraph, length: int) -> int:
    """The unroll factor: the largest allowed, or down to half of that if it then divides the length."""
    if any(node.op.is_control_flow for node in body.nodes):
        return 1
    most = max(min(length, _MOST_STEPS, _MOST_NODES // (len(body.nodes) + 1)), 1)
    return next((steps for steps in range(most, most // 2, -1) if length % steps == 0), most)


def _scan_over(node: Node, init: Tensors, span: range, steps: int) -> tuple[Tensors, Tensors]:
    _, xs, fixed = in_groups(node.inputs, len(init), node.attrs["sequences"])
    count, reverse = len(span) // steps, node.attrs["reverse"]

    def step(carries: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        results = node.attrs["bodies"][0].inline(*carries, *slices, *fixed)
        return results[: len(init)], results[len(init) :]

    chunks = [reshape(slice_axis(x, 0, span), (count, steps, *x.shape[1:])) for x in xs]
    last, ys = scan(partial(unrolled_scan, step, length=steps, reverse=reverse), init, chunks, count, reverse)
    return last, [reshape(y, (len(span), *y.shape[2:])) for y in ys]
