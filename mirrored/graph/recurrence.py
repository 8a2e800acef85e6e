"""A built-in cell along a sequence, as one primitive, with another for its gradient. Time is the first axis.

A kernel can then keep the recurrent weights on the chip for all the steps. Where there is none, each is a `scan`.
The products of the inputs, and the weights' gradients, stay outside as large products of their own.

A node names its operands in `roles`. It may have a second set of them, for a recurrence that runs at the same time.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from mirrored.graph import dtypes
from mirrored.graph.autodiff import Gradients, gradients_of
from mirrored.graph.cells import Cell, Gru, Lstm
from mirrored.graph.control.scan import Tensors
from mirrored.graph.control.unrolling import scan_once
from mirrored.graph.custom import split
from mirrored.graph.elementwise import cast, or_zeros, where
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.normalization import widen
from mirrored.graph.primitive import Kind, Labels, Primitive, Spec
from mirrored.graph.shapes import concatenate, reshape
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import compiling, emit_many, is_general

Item = TypeVar("Item")
_Named = dict[str, Tensor]

# The axes of each role: time, the batch, and others. `cs` and `hs` are the states before each step.
_AXES = {
    **dict.fromkeys(("x", "ys", "sums", "cs", "hs", "dy", "dx", "du"), "tb-"),
    **dict.fromkeys(("h", "c", "dh", "dc"), "b-"),
    **{"mask": "tb", "weights": "--", "bias": "-"},
}
_MOST_STACKED_GATES = 1 << 18  # in a step. Beyond that, copying two scans' operands together costs more than it saves.


def recurrence(
    cell: Cell, x: Tensor, states: Tensors, weights: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensors]:
    """The first state after each step, in the dtype of `x`, and the last states, in float32 at least.

    `x` is what the inputs add to the gates. `weights` is the recurrent kernel, and only a GRU's has a `bias`.
    A step keeps the states wherever its `mask` is false.
    """
    wide = [cast(state, dtypes.widened(x.dtype)) for state in states]
    given = _present(x=x, weights=weights, bias=bias, mask=mask, **dict(zip(cell.states, wide, strict=True)))
    if compiling() and not is_general():
        results = _apply(RECURRENCE, given, cell=cell, saves=True)
    else:
        results = _forward(given, cell, saves=False)
    return results["ys"], [results[name] for name in cell.states]


def by_role(items: Sequence[Item], roles: Sequence[str]) -> list[dict[str, Item]]:
    """The operands or results of each of a node's recurrences."""
    return [dict(zip(roles, items[n : n + len(roles)], strict=True)) for n in range(0, len(items), len(roles))]


def result_roles(cell: Cell, roles: Sequence[str], saves: bool = False) -> tuple[str, ...]:
    """The names of a recurrence's results. If it `saves`, the last ones are residuals for its gradient."""
    if "x" not in roles:
        return "dx", *["du"] * isinstance(cell, Gru), *_gradient_roles(cell)
    return "ys", *cell.states, *["sums", *["cs"] * isinstance(cell, Lstm)] * saves


def _gradient_roles(cell: Cell) -> list[str]:
    return [f"d{name}" for name in cell.states]


def _present(**operands: Tensor | None) -> _Named:
    return {role: x for role, x in operands.items() if x is not None}


def _apply(op: Primitive, operands: _Named, **attrs: Any) -> _Named:
    results = emit_many(op, list(operands.values()), roles=tuple(operands), **attrs)
    return by_role(results, result_roles(roles=tuple(operands), **attrs))[0]


def _blocks(x: Tensor, count: int) -> Tensors:
    """Split the last axis into one block for each gate. Splitting first lets all that follows fuse into one kernel."""
    return [widen(block) for block in split(x, [x.shape[-1] // count] * count, -1)]


def _joined(blocks: Tensors, dtype: str) -> Tensor:
    return concatenate([cast(block, dtype) for block in blocks], -1)


def _unless_masked(now: _Named, new: Tensor, old: Tensor | int) -> Tensor:
    return where(reshape(now["mask"], (*now["mask"].shape, 1)), new, old) if "mask" in now else new


def _scan(
    step: Callable[[Tensors, _Named], tuple[Tensors, Tensors]], init: Tensors, given: _Named, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """Scan `step` over those of the operands that have a time axis."""
    roles = [role for role in given if "t" in _AXES[role]]
    xs = [given[role] for role in roles]
    return scan_once(lambda carries, now: step(carries, by_role(now, roles)[0]), init, xs, len(xs[0]), reverse)


def _forward(given: _Named, cell: Cell, saves: bool) -> _Named:
    weights = given["weights"]

    def step(states: Tensors, now: _Named) -> tuple[Tensors, Tensors]:
        u = _blocks(stacked_matmul(cast(states[0], weights.dtype), weights), cell.gates)
        u = list(map(operator.add, u, _blocks(given["bias"], cell.gates))) if "bias" in given else u
        sums = cell.sums(_blocks(now["x"], cell.gates), u)
        new = list(map(partial(_unless_masked, now), cell.advance(sums, states[-1]), states))
        return new, [cast(new[0], weights.dtype), *([_joined(sums, weights.dtype), *states[1:]] if saves else [])]

    last, (ys, *saved) = _scan(step, [given[name] for name in cell.states], given)
    return by_role([ys, *last, *saved], result_roles(cell, list(given), saves))[0]


def _backward(given: _Named, cell: Cell) -> _Named:
    weights = given["weights"]

    def step(d_states: Tensors, now: _Named) -> tuple[Tensors, Tensors]:
        d_states = [d_states[0] + widen(now["dy"]), *d_states[1:]] if "dy" in now else d_states
        sums = _blocks(now["sums"], cell.sum_count)
        d_sums, direct = cell.pull_back(sums, widen(now["cs" if "cs" in now else "hs"]), d_states)
        d_sums = [_unless_masked(now, g, 0) for g in d_sums]
        only_of_x = [cast(d_sums.pop(2), weights.dtype)] if isinstance(cell, Gru) else []
        du = _joined(d_sums, weights.dtype)
        dh, *others = (_unless_masked(now, or_zeros(g, old), old) for g, old in zip(direct, d_states, strict=True))
        through_product = stacked_matmul(du, weights, (False, True), dh.dtype)
        dh = through_product if direct[0] is None and "mask" not in now else through_product + dh
        return [dh, *others], [du, *only_of_x]

    first, (du, *only_of_x) = _scan(step, [given[role] for role in _gradient_roles(cell)], given, reverse=True)
    stacks = [concatenate([du[..., : 2 * weights.shape[-2]], *only_of_x], -1), du] if only_of_x else [du]
    return by_role([*stacks, *first], result_roles(cell, list(given)))[0]


def _side_by_side(run: Callable[..., _Named], *operands: Tensor, roles: Sequence[str], **attrs: Any) -> Tensors:
    """The decomposition of a node. A small pair of recurrences is stacked, to share each step's launches."""
    sets = by_role(operands, roles)
    if len(sets) == 1 or operands[0].size // len(operands[0]) > _MOST_STACKED_GATES:
        return [y for given in sets for y in run(given, **attrs).values()]
    results = run({role: _stacked(role, [given[role] for given in sets]) for role in roles}, **attrs)
    return [y[:, n] if "t" in _AXES[role] else y[n] for n in range(len(sets)) for role, y in results.items()]


def _stacked(role: str, parts: Tensors) -> Tensor:
    """Stack one operand of a pair of recurrences along a new axis, which comes after any time axis."""
    axis, shape = _AXES[role].count("t"), (1, *parts[0].shape) if role == "bias" else parts[0].shape
    return concatenate([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def _vjp(node: Node, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
    cell, roles = node.attrs["cell"], node.attrs["roles"]
    (given,), (results,) = by_role(node.inputs, roles), by_role(node.outputs, result_roles(**node.attrs))
    (upstream,) = by_role(gradients, list(results))
    if upstream["sums"] is not None or upstream.get("cs") is not None:  # a higher derivative
        return gradients_of(partial(_side_by_side, _forward, **node.attrs), node.inputs, gradients, wanted)
    ys, first = results["ys"], given["h"]
    hs = concatenate([reshape(cast(first, ys.dtype), (1, *first.shape)), ys[:-1]], 0)
    memory = {"cs": results["cs"]} if "cs" in results else {"hs": hs}
    operands = _present(sums=results["sums"], weights=given["weights"], dy=upstream["ys"], mask=given.get("mask"))
    operands |= {f"d{name}": or_zeros(upstream[name], given[name]) for name in cell.states}
    found = _apply(RECURRENCE_GRAD, operands | memory, cell=cell)
    du = found.get("du", found["dx"])
    d_weights = stacked_matmul(reshape(hs, (-1, hs.shape[-1])), reshape(du, (-1, du.shape[-1])), (True, False))
    found |= {"dweights": d_weights, "dbias": du}
    return [found.get(f"d{role}") for role in roles]


def _specs(*operands: Tensor, cell: Cell, **attrs: Any) -> list[Spec]:
    (length, batch, _), (units, _), dtype = operands[0].shape, operands[1].shape, operands[0].dtype
    blocks = {"sums": cell.sum_count, "dx": cell.gates, "du": cell.gates}

    def spec(role: str) -> Spec:
        if "t" not in _AXES[role]:
            return (batch, units), dtypes.widened(dtype)
        return (length, batch, blocks.get(role, 1) * units), dtypes.widened(dtype) if role == "cs" else dtype

    return list(map(spec, result_roles(cell, **attrs))) * (len(operands) // len(attrs["roles"]))


def _axes(*tensors: Tensor, **attrs: Any) -> list[Labels]:
    groups = attrs["roles"], result_roles(**attrs)
    count = len(tensors) // sum(map(len, groups))
    return [_AXES[role].replace("t", "-") for roles in groups for role in roles * count]


def multiply_adds(sequence: Tensor, weights: Tensor, *others: Tensor) -> float:
    """The multiply-adds of a node. A second recurrence is recognized by its sequence and weights' shapes."""
    count = 1 + any((a.shape, b.shape) == (sequence.shape, weights.shape) for a, b in pairwise(others))
    return count * sequence.shape[0] * sequence.shape[1] * weights.size


# Each set of operands starts with a sequence and the weights.
RECURRENCE = Primitive(
    "recurrence",
    Kind.LIBRARY,
    infer=_specs,
    vjp=_vjp,
    axes=_axes,
    cost=multiply_adds,
    decomposition=partial(_side_by_side, _forward),
    takes_huge_tensors=True,
)
RECURRENCE_GRAD = Primitive(
    "recurrence_grad",
    Kind.LIBRARY,
    infer=_specs,
    axes=_axes,
    cost=multiply_adds,
    decomposition=partial(_side_by_side, _backward),
    takes_huge_tensors=True,
)
