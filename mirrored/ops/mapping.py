"""Applying a function along an axis."""

from collections.abc import Callable
from typing import Any

from mirrored import tree
from mirrored.graph.shapes import axis_of, concatenate, slice_axis
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import to_tensor
from mirrored.ops.scan import scan
from mirrored.ops.shapes import flip, moveaxis, reshape, stack


def map(f: Callable[[Any], Any], xs: Any) -> Any:
    """Stack `f(x)` for each slice `x` along axis 0 of `xs`. Inputs and results may be nests.

    It runs as a loop. Code that is written for whole arrays is faster, and can be split between replicas.
    """
    return scan(lambda carry, x: (carry, f(x)), (), xs)[1]


def associative_scan(f: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The running result of an associative `f(earlier, later)` along `axis`, in about 2 log2(n) calls on slices."""
    if not callable(f):
        raise TypeError(f"associative_scan needs a function `f(a, b)`, but got {f!r}.")
    leaves = [to_tensor(leaf) for leaf in tree.flatten(elems)]
    if len({leaf.shape[axis_of(axis, leaf.ndim)] for leaf in leaves}) != 1:
        raise ValueError(f"associative_scan needs one size along axis {axis}, but got {[x.shape for x in leaves]}.")

    def join(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        return [to_tensor(y) for y in tree.flatten(f(tree.pack_like(elems, earlier), tree.pack_like(elems, later)))]

    results = _scan_in_pairs(join, [flip(x, axis) for x in leaves] if reverse else leaves, axis)
    return tree.pack_like(elems, [flip(y, axis) for y in results] if reverse else results)


def _scan_in_pairs(join: Callable[..., list[Tensor]], xs: list[Tensor], axis: int) -> list[Tensor]:
    """A parallel prefix scan: scanning adjacent pairs gives the odd positions, and the even ones follow."""

    def at(tensors: list[Tensor], places: range) -> list[Tensor]:
        return [slice_axis(x, axis_of(axis, x.ndim), places) for x in tensors]

    length = xs[0].shape[axis]
    if length < 2:
        return xs
    odd = _scan_in_pairs(join, join(at(xs, range(0, length - 1, 2)), at(xs, range(1, length, 2))), axis)
    even = at(xs, range(1))
    if length > 2:
        later = join(at(odd, range((length - 1) // 2)), at(xs, range(2, length, 2)))
        even = [concatenate(pair, axis) for pair in zip(even, later, strict=True)]
    return [_interleaved(a, b, axis) for a, b in zip(even, odd, strict=True)]


def _interleaved(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    even, odd = moveaxis(even, axis, -1), moveaxis(odd, axis, -1)
    count = odd.shape[-1]
    pairs = reshape(stack([even[..., :count], odd], -1), (*odd.shape[:-1], 2 * count))
    return moveaxis(pairs if even.shape[-1] == count else concatenate([pairs, even[..., count:]], -1), -1, axis)
