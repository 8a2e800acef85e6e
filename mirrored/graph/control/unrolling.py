"""Choosing between tracing a user's loop once, and calling it for each step.

Once is far quicker to compile, but some Python needs a call for each step: it counts its calls, collects tensors in a
list or with `add_loss`, or branches on the value of a constant carry. Such a step is traced again, unrolled.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

from mirrored.graph.control.body import Body
from mirrored.graph.control.scan import ScanStep, Tensors, record_scan, scan, trace_step
from mirrored.graph.custom import split
from mirrored.graph.printer import format_graph
from mirrored.graph.shapes import concatenate, reshape, stack
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import IS_DISCARDED, Trace, compiling, current_trace

Result = TypeVar("Result")
AnyTrace = TypeVar("AnyTrace", bound=Trace)

_MOST_PEELED_STEPS = 3


class NeedsUnrollingError(Exception):
    """A user's function cannot be traced once for all its calls."""


def with_unrolling_fallback(new_trace: Callable[[], AnyTrace], run: Callable[[AnyTrace], Result]) -> Result:
    """Return `run(new_trace())`. If that fails after a user's loop was traced once, try again, unrolled."""
    trace = new_trace()
    trace.notes[_UNROLLS] = False
    try:
        result = run(trace)
        if not trace.notes.get(IS_DISCARDED):
            return result
    except Exception:  # of any kind: a list with too few items makes a ValueError, as a bad shape does
        if IS_DISCARDED not in trace.notes:
            raise
    trace = new_trace()
    trace.notes[_UNROLLS] = True
    return run(trace)


_UNROLLS = "unrolls users' functions"


def may_roll() -> bool:
    """Whether a user's function may be traced once, as a subgraph of the active trace."""
    trace = current_trace()
    if trace is None or trace.is_eager or trace.notes.get(_UNROLLS):
        return False
    if _UNROLLS in trace.notes:
        trace.notes.setdefault(IS_DISCARDED, False)
    return True


def users_scan(
    step: ScanStep, init: Tensors, xs: Tensors, length: int, reverse: bool = False, peeled: int = 0
) -> tuple[Tensors, Tensors]:
    """A scan for a user's `step`, which is unrolled or peeled if one trace cannot stand for all its calls."""
    if length == 1 or not may_roll():
        return unrolled_scan(step, init, xs, length, reverse)
    body = trace_step(step, init, xs)
    if _computation(body) != _computation(trace_step(step, init, xs)):
        body.trace.discard(NeedsUnrollingError("The body of a loop computes something else each time it is called."))
    if any(y.dtype != x.dtype or y.mask is not x.mask for x, y in zip(init, body.results, strict=False)):
        return _after_one_step(step, init, xs, length, reverse, peeled)
    last, ys = record_scan(body, init, xs, length, reverse)
    for y, x in zip(last, init, strict=True):
        y.mask = x.mask
    return last, ys


def _after_one_step(
    step: ScanStep, init: Tensors, xs: Tensors, length: int, reverse: bool, peeled: int
) -> tuple[Tensors, Tensors]:
    """Peel off the first step, which changes a carry's dtype or mask, as when a float sum starts from 0."""
    if peeled == _MOST_PEELED_STEPS:
        raise NeedsUnrollingError("What a loop carries changes its dtype or its mask in every step.")
    order = slice(None, None, -1 if reverse else 1)
    parts = [split(x, [1, length - 1][order], 0)[order] for x in xs]
    carries, first = unrolled_scan(step, init, [part[0] for part in parts], 1)
    last, rest = users_scan(step, carries, [part[1] for part in parts], length - 1, reverse, peeled + 1)
    return last, [concatenate([y, ys][order], 0) for y, ys in zip(first, rest, strict=True)]


def _computation(body: Body) -> Hashable:
    """A key that is equal for two bodies that compute the same from the same tensors and variables."""
    results = [*body.results, *body.after(body.written)]
    subgraph, _ = body.close(body.arguments, results)
    used = [*(x for node in all_nodes(subgraph.nodes) for x in node.inputs), *results]
    constants = tuple(x.data.tobytes() for x in used if x.data is not None)
    return format_graph(subgraph), constants, tuple(map(id, [*body.captures(body.arguments, results), *body.written]))


def scan_once(
    step: ScanStep, init: Tensors, xs: Tensors, length: int, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """A scan for the library's own steps, which are known to trace the same every time."""
    return (scan if compiling() and length > 1 else unrolled_scan)(step, init, xs, length, reverse)


def unrolled_scan(
    step: ScanStep, init: Tensors, xs: Tensors, length: int, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """As `scan`, by calling `step` for each index. It needs no trace."""
    slices, carries, ys = list(map(unstack, xs)), init, {}
    for t in reversed(range(length)) if reverse else range(length):
        carries, ys[t] = step(carries, [x[t] for x in slices])
    return carries, [stack(column) for column in zip(*(ys[t] for t in range(length)), strict=True)]


def unstack(x: Tensor) -> Tensors:
    """The slices along axis 0."""
    return [reshape(part, x.shape[1:]) for part in split(x, [1] * len(x), 0)]
