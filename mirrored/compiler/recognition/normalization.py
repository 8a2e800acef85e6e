"""(x - mean) / sqrt(variance + epsilon) * scale + offset, whose gradient takes fewer passes than the chain rule's."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from mirrored.compiler.recognition.patterns import Forward, Replacements, is_float_cast, number, other_operand
from mirrored.graph import dtypes
from mirrored.graph.custom import LABEL
from mirrored.graph.elementwise import ADD, CAST, DIVIDE, MULTIPLY, SUBTRACT, cast
from mirrored.graph.normalization import normalize, widen
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.reductions import SUM
from mirrored.graph.shapes import RESHAPE, reshape
from mirrored.graph.tensor import Node, Shape, Tensor, constant
from mirrored.graph.trace import scoped


class _Statistic(NamedTuple):
    of: Tensor
    value: Tensor  # as it was first computed
    shape: Shape  # with the axes kept


class _Factor(NamedTuple):
    tensor: Tensor
    divides: bool


def fuse_normalization(forward: Forward) -> Replacements:
    """Find each such pattern, and trace `normalize` in its place."""
    found: Replacements = {}
    for node in forward.nodes:
        if (
            node.output in forward.reached
            and forward.maker(node.output, SUBTRACT)
            and (mean := _centering(forward, node))
        ):
            for use in forward.uses[node.output]:
                with scoped(use.output.scope):
                    found = _fused(forward, mean, node.output, use) | found
    return found


def _fused(forward: Forward, mean: _Statistic, centered: Tensor, use: Node) -> Replacements:
    y, factors, offset = _affine(forward, centered, use)
    spreads = [(at, spread) for at, factor in enumerate(factors) if (spread := _spread(forward, factor, mean))]
    if not spreads:
        return {}
    (at, (variance, epsilon)), x = spreads[0], mean.of
    scale = reduce(_times, factors[:at] + factors[at + 1 :], constant(1, dtypes.widened(x.dtype)))
    y = _rounded(forward, y, x.dtype)
    axes = [axis for axis, size in enumerate(mean.shape) if size != x.shape[axis]]
    results = normalize(x if y.dtype == x.dtype else widen(x), axes, scale, offset, epsilon)
    olds = y, mean.value, variance.value
    return {old: cast(reshape(new, old.shape), old.dtype) for old, new in zip(olds, results, strict=True)}


def _times(product: Tensor, factor: _Factor) -> Tensor:
    x = cast(factor.tensor, product.dtype)
    return product / x if factor.divides else x if number(product) == 1 else product * x


def _affine(forward: Forward, x: Tensor, use: Node) -> tuple[Tensor, list[_Factor], Tensor]:
    """Follow `x` through products with smaller tensors and one addition. Returns the result, factors and offset."""
    factors: list[_Factor] = []
    node = use if forward.maker(use.output, use.op) else None
    while node and node.output.shape == x.shape:
        if not is_float_cast(node):
            if node.op not in (MULTIPLY, DIVIDE, ADD) or (other := other_operand(node, x)).size >= x.size:
                break
            if node.op is ADD:
                return node.output, factors, other
            if node.op is DIVIDE and other is node.inputs[0]:
                break
            factors += _factors(forward, _Factor(other, node.op is DIVIDE))
        x = node.output
        node = forward.only_use(x, CAST, MULTIPLY, DIVIDE, ADD)
    return x, factors, constant(0.0)


def _factors(forward: Forward, factor: _Factor) -> Iterator[_Factor]:
    if node := forward.maker(factor.tensor, MULTIPLY, DIVIDE):
        yield from _factors(forward, _Factor(node.inputs[0], factor.divides))
        yield from _factors(forward, _Factor(node.inputs[1], factor.divides != (node.op is DIVIDE)))
    else:
        yield factor


def _rounded(forward: Forward, y: Tensor, dtype: str) -> Tensor:
    """The cast of `y` to this dtype, if that is its only use, or else `y`."""
    x = y
    while x.dtype != dtype and (node := forward.only_use(x, RESHAPE, CAST)) and dtypes.is_float(node.output.dtype):
        x = node.output
    return x if x.dtype == dtype else y


def _spread(forward: Forward, factor: _Factor, mean: _Statistic) -> tuple[_Statistic, float] | None:
    """The variance that goes with this mean, and epsilon, if the factor is 1 / sqrt(variance + epsilon)."""
    root = forward.maker(_unwrapped(forward, factor.tensor), PRIMITIVES["sqrt" if factor.divides else "rsqrt"])
    total = root and forward.maker(_unwrapped(forward, root.inputs[0]), ADD)
    if not total or not _lines_up(factor.tensor, mean):
        return None
    term, epsilon = total.inputs if total.inputs[0].data is None else total.inputs[::-1]
    variance, added = _variance(forward, term), number(epsilon)
    return (variance, added) if variance and added is not None and _are_alike(variance, mean) else None


def _centering(forward: Forward, difference: Node) -> _Statistic | None:
    """The mean, if this subtraction takes a tensor's own mean from it."""
    x, subtracted = difference.inputs
    mean = _mean(forward, subtracted) if subtracted.size < x.size else None
    return mean if mean and mean.of is forward.unwidened(x) and _lines_up(subtracted, mean) else None


def _mean(forward: Forward, y: Tensor) -> _Statistic | None:
    y = _unwrapped(forward, y)
    if (scaling := forward.scaling(y)) and (total := forward.maker(_unwrapped(forward, scaling[0]), SUM)):
        x, shape = total.inputs[0], total.output.shape
        is_mean = dtypes.is_float(x.dtype) and math.isclose(scaling[1] * x.size, y.size, rel_tol=1e-6)
        return _Statistic(forward.unwidened(x), y, shape) if is_mean else None
    return _of_moments(forward, y, 0)


def _variance(forward: Forward, y: Tensor) -> _Statistic | None:
    if (average := _mean(forward, y)) is None:
        return _of_moments(forward, _unwrapped(forward, y), 1)
    square = forward.maker(average.of, MULTIPLY)
    difference = square and square.inputs[0] is square.inputs[1] and forward.maker(square.inputs[0], SUBTRACT)
    mean = difference and _centering(forward, difference)
    return average._replace(of=mean.of) if mean and mean.shape == average.shape else None


def _of_moments(forward: Forward, y: Tensor, result: int) -> _Statistic | None:
    node = forward.maker(y, LABEL)
    if not node or node.attrs["name"] != "moments" or node.outputs[result] is not y:
        return None
    return _Statistic(forward.unwidened(node.inputs[2]), node.inputs[result], y.shape)


def _unwrapped(forward: Forward, x: Tensor) -> Tensor:
    """The tensor that `x` is only a reshape or a float cast of."""
    while (node := forward.maker(x, RESHAPE, CAST)) and (node.op is RESHAPE or is_float_cast(node)):
        x = node.inputs[0]
    return x


def _lines_up(x: Tensor, statistic: _Statistic) -> bool:
    return (1,) * (len(statistic.shape) - x.ndim) + x.shape == statistic.shape


def _are_alike(a: _Statistic, b: _Statistic) -> bool:
    return a.of is b.of and a.shape == b.shape
