"""Loops of a fixed length."""

import operator
from collections.abc import Callable
from typing import Any

from mirrored.graph.control.unrolling import unrolled_scan, users_scan
from mirrored.graph.tensor import Tensor
from mirrored.ops.control import while_loop
from mirrored.ops.core import to_tensor
from mirrored.ops.dispatch import operation
from mirrored.ops.nests import carried_on, present, refilled, tensors


@operation
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each slice `x` along axis 0 of `xs`, starting from `init`.

    It returns the last carry and the stacked `y`s. All of these may be nests. Without `xs`, it runs `length` steps.
    With `reverse` it starts at the end, and each `y` keeps the position of its `x`.

    A compiled step traces `f` as one loop body or, with `unroll=True`, once for each step. An integer `unroll` is
    ignored.
    """
    if not callable(f):
        raise TypeError(f"scan needs a function `f(carry, x)`, but got {f!r}.")
    if not isinstance(unroll, int) or (unroll < 1 and unroll is not False):
        raise ValueError(f"`unroll` must be a positive integer or a boolean, but got {unroll!r}.")
    carry, sequences, ys = tensors(init), tensors(xs), None

    def step(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal ys
        new, ys = f(refilled(carry, carries), refilled(sequences, slices))
        return carried_on("scan", carry, new), present(tensors(ys))

    run = unrolled_scan if unroll is True else users_scan
    last, stacked = run(step, present(carry), present(sequences), _length(present(sequences), length), reverse)
    return refilled(carry, last), refilled(ys, stacked)


@operation
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any) -> Any:
    """`value = body_fun(i, value)` for each `i` in `range(lower, upper)`.

    With bounds that are known while tracing, `i` is a Python integer and the loop is unrolled: for a long one, `scan`
    compiles faster. With bounds that depend on data, it is a `while_loop`.
    """
    value = tensors(init_val)
    if any(to_tensor(bound).data is None for bound in (lower, upper)):
        return while_loop(lambda i, _: i < upper, lambda i, x: (i + 1, body_fun(i, x)), (lower, value))[1]
    try:
        steps = range(operator.index(lower), operator.index(upper))
    except TypeError as error:
        raise TypeError(f"fori_loop needs integer bounds, but got {lower!r} and {upper!r}.") from error
    for i in steps:
        value = refilled(value, carried_on("fori_loop", value, body_fun(i, value)))
    return value


def _length(sequences: list[Tensor], length: int | None) -> int:
    lengths = {x.shape[0] if x.ndim else 0 for x in sequences} | ({length} if length is not None else set())
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(
            "scan needs one length of 1 or more, from `length` or from axis 0 of all `xs`, "
            f"but got length={length} and shapes {[x.shape for x in sequences]}."
        )
    return lengths.pop()
