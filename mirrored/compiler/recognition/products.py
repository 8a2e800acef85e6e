"""Merging matmuls of one input with several weights, such as query, key and value, into one wide matmul.

That fills a GPU better, and the input's gradient is one product in place of a sum of several.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from mirrored.compiler.recognition.patterns import Forward, Replacements, is_float_cast, other_operand
from mirrored.graph.custom import split
from mirrored.graph.elementwise import ADD, CAST, RELU
from mirrored.graph.matmul import MATMUL, stacked_matmul
from mirrored.graph.shapes import RESHAPE, concatenate, replaced, reshape
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import active_trace, scoped

_ALIGNMENT = 8  # of each part's width, so that kernels can read it in whole vectors
_SMALL_BYTES = 1 << 18  # weights that are joined in less time than a launch takes


class _Projection(NamedTuple):
    """A matmul with a weight. `results` are its result, plus any bias, in each shape that it goes through."""

    product: Node
    variable: Tensor
    bias: Tensor | None
    results: list[Tensor]


def merge_products(forward: Forward) -> Replacements:
    found: Replacements = {}
    for run in _runs(forward):
        (rows, _), weights = run[0].product.output.shape, [each.product.inputs[1] for each in run]
        # Each step joins the weights anew, which pays only if they are no larger than the input.
        pays = sum(w.shape[1] for w in weights) <= rows or sum(w.nbytes for w in weights) <= _SMALL_BYTES
        if pays and len({each.variable for each in run}) == len(run) and (joint := _side_by_side(run)):
            with scoped(run[0].product.output.scope):
                found |= zip(joint[0], _merged(run, *joint), strict=True)
    return found


def _merged(run: list[_Projection], results: Sequence[Tensor], axis: int) -> tuple[Tensor, ...]:
    y = stacked_matmul(run[0].product.inputs[0], concatenate([each.product.inputs[1] for each in run], 1))
    if biases := [reshape(each.bias, (-1,)) for each in run if each.bias is not None]:
        y += concatenate(biases, 0)
    sizes = [result.shape[axis] for result in results]
    return split(reshape(y, replaced(results[0].shape, axis, sum(sizes))), sizes, axis)


def _runs(forward: Forward) -> Iterator[list[_Projection]]:
    """Runs of consecutive matmuls that can merge. Moving a distant one up would hold memory and delay its gradient."""
    variables = {values[0] for values in active_trace().versions.values()}
    heavy = [node for node in forward.nodes if node.op.is_heavy]
    for _, nodes in groupby(heavy, lambda node: _input_of(forward, node) if node.op is MATMUL else node):
        if len(products := list(nodes)) > 1:
            projections = filter(None, (_projection(forward, product, variables) for product in products))
            runs = (list(run) for _, run in groupby(projections, lambda each: _kind(forward, each)))
            yield from (run for run in runs if len(run) > 1)


def _input_of(forward: Forward, product: Node) -> Hashable:
    """A key that is equal for matmuls of the same input, though each layer reshapes and casts it separately."""
    x, passed = product.inputs[0], set()
    while (node := forward.maker(x, RESHAPE, CAST)) and (node.op is RESHAPE or is_float_cast(node)):
        passed.add(x.dtype)
        x = node.inputs[0]
    return id(x), frozenset(passed - {x.dtype}), product.inputs[0].shape, product.output.dtype


def _kind(forward: Forward, projection: _Projection) -> Hashable:
    """A key for the projections that may merge. A frozen or unused weight must not get a gradient with the others."""
    is_trained = projection.product.inputs[1] in forward.varying
    return is_trained, projection.results[-1] in forward.reached, projection.bias is None


def _projection(forward: Forward, product: Node, variables: set[Tensor]) -> _Projection | None:
    (x, weight), y, bias = product.inputs, product.output, None
    is_plain = x.ndim == 2 and not any(product.attrs["flip"]) and x.dtype == y.dtype and forward.maker(y, MATMUL)
    if not is_plain or not y.size or y.shape[1] % _ALIGNMENT or _origin(weight) not in variables:
        return None
    results = [y]
    while node := forward.only_use(y, RESHAPE, ADD):
        if node.op is ADD:
            if bias is not None or not _is_bias(other := other_operand(node, y), y, weight.shape[1], variables):
                break
            bias, results = other, []
        results.append(y := node.output)
    # A product would do a ReLU itself, and the next product cannot read a part of a tensor.
    is_read_in_place = not any(use.op in (RELU, MATMUL) for use in forward.uses[y])
    return _Projection(product, _origin(weight), bias, results) if is_read_in_place else None


def _is_bias(x: Tensor, y: Tensor, columns: int, variables: set[Tensor]) -> bool:
    shape = x.shape[next((axis for axis, size in enumerate(x.shape) if size != 1), 0) :]
    return x.size == columns and x.ndim <= y.ndim and shape == y.shape[-len(shape) :] and _origin(x) in variables


def _origin(x: Tensor) -> Tensor:
    while x.node and (x.node.op.rearranges or x.node.op is CAST):
        x = x.node.inputs[0]
    return x


def _side_by_side(run: list[_Projection]) -> tuple[Sequence[Tensor], int] | None:
    """The latest results whose shapes differ along just the first axis after the rows, and that axis."""
    rows = len(run[0].product.output)
    for results in reversed(list(zip(*(each.results for each in run), strict=False))):
        for axis in range(min(result.ndim for result in results)):
            shapes = {replaced(result.shape, axis, 1) for result in results}
            if len(shapes) == 1 and math.prod(results[0].shape[:axis]) == rows:
                return results, axis
    return None
