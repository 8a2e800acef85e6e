"""Loops. They unroll while tracing, so their lengths are static and the compiler fuses across their steps."""

import operator
from collections.abc import Callable
from typing import Any

from mirrored import tree
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import stack, unstack


@operation
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each `x` along axis 0 of `xs`. Returns the last carry and the stacked `y`s.

    All of these may be nests. With `reverse` it starts at the end, and each `y` stays in its `x`'s place.
    `unroll` is a hint that changes nothing.
    """
    if not callable(f):
        raise TypeError(f"scan needs a function `f(carry, x)`, but got {f!r}.")
    if not isinstance(unroll, int) or (unroll < 1 and unroll is not False):
        raise ValueError(f"`unroll` must be a positive integer or a boolean, but got {unroll!r}.")
    sequences = tree.flatten(_tensors(xs))
    steps = range(_length([x for x in sequences if x is not None], length))
    slices = [[None] * len(steps) if x is None else unstack(x) for x in sequences]
    carry, ys = _tensors(init), {}
    for t in reversed(steps) if reverse else steps:
        new, ys[t] = f(carry, tree.pack_like(xs, (x[t] for x in slices)))
        carry = _same_kind("scan", carry, new)
    columns = zip(*(tree.flatten(ys[t]) for t in steps), strict=True)
    return carry, tree.pack_like(ys[0], (None if column[0] is None else stack(column) for column in columns))


@operation
def fori_loop(lower: int, upper: int, body_fun: Callable[[int, Any], Any], init_val: Any) -> Any:
    """`value = body_fun(i, value)` for each `i` in `range(lower, upper)`. The bounds must be known while tracing."""
    try:
        steps = range(operator.index(lower), operator.index(upper))
    except TypeError as error:
        raise TypeError(
            f"fori_loop needs integer bounds that are known while tracing, but got {lower!r} and {upper!r}. "
            "Loop to the greatest bound, and keep the old value with `ops.where` once past the real one."
        ) from error
    value = _tensors(init_val)
    for i in steps:
        value = _same_kind("fori_loop", value, body_fun(i, value))
    return value


def _tensors(nest: Any) -> Any:
    return tree.map_structure(lambda leaf: None if leaf is None else to_tensor(leaf), nest)


def _length(sequences: list[Tensor], length: int | None) -> int:
    lengths = {x.shape[0] if x.ndim else 0 for x in sequences} | ({length} if length is not None else set())
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(
            "scan needs one length of 1 or more, from `length` or from axis 0 of all `xs`, "
            f"but got length={length} and shapes {[x.shape for x in sequences]}."
        )
    return lengths.pop()


def _same_kind(loop: str, old: Any, new: Any) -> Any:
    new = _tensors(new)
    before, after = ([getattr(x, "shape", None) for x in tree.flatten(nest)] for nest in (old, new))
    if tree.form(old) != tree.form(new) or before != after:
        raise ValueError(f"What {loop} carries must keep its structure and shapes, but went from {before} to {after}.")
    return new
