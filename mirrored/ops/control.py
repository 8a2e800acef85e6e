"""Branches, loops whose length depends on data, and recomputation."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from mirrored import tree
from mirrored.graph import dtypes
from mirrored.graph.control.body import Body
from mirrored.graph.control.recomputation import recomputed
from mirrored.graph.control.switch import record_switch
from mirrored.graph.control.unrolling import may_roll
from mirrored.graph.control.while_loop import record_while
from mirrored.graph.elementwise import apply, cast, promote, where
from mirrored.graph.handover import revising_effects
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import Trace, compiling, current_trace
from mirrored.ops.core import to_tensor
from mirrored.ops.nests import carried_on, present, refilled, tensors

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    """Return `true_fn()` if the scalar `pred` is true, and `false_fn()` otherwise.

    Both functions must return the same structure and shapes. A compiled step traces both, but only the branch that is
    taken assigns variables or adds to a gradient, even if the other would give NaN.
    """
    return _choose("cond", cast(~_scalar("cond", cast(pred, "bool")), "int32"), [true_fn, false_fn])


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Return `branches[index](*operands)`, under the rules of `cond`. An `index` out of range is clamped."""
    if not isinstance(branches, list | tuple) or not branches or not all(map(callable, branches)):
        raise TypeError(f"switch needs a list of one or more functions, but got {branches!r}.")
    number = _scalar("switch", to_tensor(index))
    if dtypes.is_float(number.dtype):
        raise TypeError(f"switch needs an integer index, but got {number.dtype}.")
    number = cast(apply("minimum", apply("maximum", number, 0), len(branches) - 1), "int32")
    return _choose("switch", number, [partial(branch, *operands) for branch in branches])


def _scalar(name: str, x: Tensor) -> Tensor:
    if x.size != 1:
        raise ValueError(
            f"{name} needs one value to decide by, but got shape {x.shape}. "
            "Reduce it with `ops.any` or `ops.all`, or use `ops.where` to choose for each element."
        )
    return reshape(x, ())


def _choose(name: str, index: Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    trace = current_trace()
    if index.data is not None or trace is None:
        return branches[int(index)]()
    if not may_roll():
        nests = [_run_in_line(trace, index == number, branch) for number, branch in enumerate(branches)]
        _check_alike(name, nests)
        return refilled(nests[0], (_selected(index, column) for column in zip(*map(present, nests), strict=True)))
    nests = []

    def results(branch: Callable[[], Any]) -> list[Tensor]:
        nests.append(branch())
        return present(tensors(nests[-1]))

    bodies = [Body(partial(results, branch)) for branch in branches]
    _check_alike(name, nests)
    _adapt_numbers(bodies, nests)
    return refilled(nests[0], record_switch(index, bodies))


def _check_alike(name: str, nests: Sequence[Any]) -> None:
    first, *others = (tree.map_structure(lambda x: None if x is None else np.shape(x), nest) for nest in nests)
    for other in others:
        if other != first:
            raise ValueError(f"The branches of {name} must give equal shapes, not {first} and {other}.")


def _adapt_numbers(bodies: Sequence[Body], nests: Sequence[Any]) -> None:
    """As in arithmetic, a plain number takes the dtype of the tensors that the other branches give."""
    for at, column in enumerate(zip(*map(present, nests), strict=True)):
        numbers = {n: x for n, x in enumerate(column) if isinstance(x, int | float | np.number)}
        others = [constant(0, body.results[at].dtype) for n, body in enumerate(bodies) if n not in numbers]
        for n, adapted in zip(numbers, promote(*numbers.values(), *others) if numbers else (), strict=False):
            bodies[n].results[at] = adapted


def _selected(index: Tensor, values: Sequence[Any]) -> Tensor:
    return to_tensor(reduce(lambda chosen, n: where(index == n, values[n], chosen), range(1, len(values)), values[0]))


def _run_in_line(trace: Trace, taken: Tensor, function: Callable[[], Any]) -> Any:
    """Trace a branch that always runs, but whose assignments and checks take effect only if `taken` is true."""
    before, checks = {storage: values[-1] for storage, values in trace.versions.items()}, len(trace.checks)
    with revising_effects():
        result = function()
    for storage, values in trace.versions.items():
        old = before.get(storage, values[0])
        if values[-1] is not old:
            trace.undo_unless(taken, storage, old)
    trace.checks[checks:] = [(where(taken, worst, -np.inf), message) for worst, message in trace.checks[checks:]]
    return result


def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any, maximum_iterations: Any = None
) -> Any:
    """Repeat `loop_vars = body(*loop_vars)` while `cond(*loop_vars)` is true, and return the final `loop_vars`.

    `loop_vars` is a tuple or list of nests of tensors, or a single nest, and must keep its shapes. The condition is a
    scalar, which may depend on any row of the batch. A gradient through the loop needs an integer `maximum_iterations`.
    """
    if not callable(cond) or not callable(body):
        raise TypeError(f"while_loop needs two functions, `cond` and `body`, but got {cond!r} and {body!r}.")
    is_tuple = isinstance(loop_vars, list | tuple)
    values = tensors(tuple(loop_vars) if is_tuple else (loop_vars,))

    def goes_on(count: Tensor, flat: Sequence[Tensor]) -> Tensor:
        holds = _scalar("while_loop", cast(cond(*refilled(values, flat)), "bool"))
        return holds if maximum_iterations is None else holds & (count < maximum_iterations)

    def iteration(_: Tensor, count: Tensor, *flat: Tensor) -> list[Tensor]:
        new = body(*refilled(values, flat))
        new = tuple(new) if is_tuple and isinstance(new, list | tuple) else (new,)
        widened = [promote(y, x)[0] for x, y in zip(flat, carried_on("while_loop", values, new), strict=True)]
        return [goes_on(count + 1, widened), count + 1, *widened]

    init = [goes_on(to_tensor(0), present(values)), to_tensor(0), *present(values)]
    last = refilled(values, _repeat(iteration, init, _static_limit(maximum_iterations))[2:])
    return last if is_tuple else last[0]


def _static_limit(limit: Any) -> int | None:
    if limit is None or (isinstance(limit, Tensor) and limit.data is None) or hasattr(limit, "__tensor__"):
        return None
    try:
        return max(operator.index(limit), 1)
    except TypeError:
        raise TypeError(f"`maximum_iterations` must be an integer or None, but got {limit!r}.") from None


def _repeat(iteration: Callable[..., list[Tensor]], carries: list[Tensor], limit: int | None) -> list[Tensor]:
    """Apply `iteration` while the first carry is true. If it widens a carry's dtype, trace it again with that."""
    if not compiling():
        while carries[0]:
            carries = iteration(*carries)
        return carries
    body = Body(iteration, carries)
    if any(x.dtype != y.dtype for x, y in zip(carries, body.results, strict=True)):
        return _repeat(iteration, [cast(x, y.dtype) for x, y in zip(carries, body.results, strict=True)], limit)
    return record_while(body, carries, limit)


def remat(f: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Gradient checkpointing: wrap the function or layer `f` so that the backward pass recomputes its activations.

    Only the inputs of `f` are kept, which trades time for memory. Results do not change: dropout draws the same masks,
    and moving statistics are updated once.

    ```pycon
    >>> block = layers.Dense(4, "relu")
    >>> mirrored.remat(block)(np.ones((2, 3))).shape
    (2, 4)

    ```
    """
    if not callable(f):
        raise TypeError(f"remat needs a function or a layer, but got {f!r}.")

    @wraps(f, updated=())
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        trace = current_trace()
        start, result = len(trace.nodes) if trace else 0, f(*args, **kwargs)
        made = [y for y in dict.fromkeys(x for x in tree.flatten(result) if isinstance(x, Tensor)) if y.data is None]
        if trace is None or not made:
            return result
        marked = dict(zip(made, recomputed(trace.nodes[start:], made), strict=True))
        for old, new in marked.items():
            new.mask, new.logits = old.mask, old.logits
        return tree.map_structure(lambda y: marked.get(y, y) if isinstance(y, Tensor) else y, result)

    return wrapper
