"""Conversions between the nests that users' loops and branches pass around, and the graph's flat lists."""

from collections.abc import Iterable
from typing import Any

from mirrored import tree
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import to_tensor


def tensors(nest: Any) -> Any:
    """The nest with each leaf as a tensor. None stays."""
    return tree.map_structure(lambda leaf: None if leaf is None else to_tensor(leaf), nest)


def present(nest: Any) -> list[Any]:
    """The leaves that are not None."""
    return [leaf for leaf in tree.flatten(nest) if leaf is not None]


def refilled(nest: Any, values: Iterable[Any]) -> Any:
    """The inverse of `present`: a nest like this one, with these values."""
    remaining = iter(values)
    return tree.pack_like(nest, [None if leaf is None else next(remaining) for leaf in tree.flatten(nest)])


def carried_on(loop: str, old: Any, new: Any) -> list[Tensor]:
    """Check that a loop's body kept the structure and shapes of `old`, and return the tensors of `new`."""
    new = tensors(new)
    before, after = ([getattr(x, "shape", None) for x in tree.flatten(nest)] for nest in (old, new))
    if tree.form(old) != tree.form(new) or before != after:
        raise ValueError(f"What {loop} carries must keep its structure and shapes, but went from {before} to {after}.")
    return present(new)
