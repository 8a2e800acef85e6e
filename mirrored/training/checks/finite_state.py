"""Keeping NaN and infinity out of variables. A step that would store one fails, and so changes nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import reduce
from operator import and_

from mirrored.graph import dtypes
from mirrored.graph.elementwise import WHERE, apply, where
from mirrored.graph.reductions import ALL_FINITE, all_finite, require
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import Trace, VariableStorage
from mirrored.training.checks.bounds import Bounds, unaliased

NOT_FINITE = "The loss or its gradient is NaN or infinite, or a variable would become so."
# Half the gap between the largest float32s. Adding less than this to a finite weight cannot make it infinite.
_LARGEST_CHANGE = 2.0**103

_Conditions = tuple[tuple[Tensor, bool], ...]  # scalar flags, and the value that each has
_Candidates = list[tuple[_Conditions, Tensor]]


def require_finite(trace: Trace, storages: Collection[VariableStorage], also: Tensor | None = None) -> None:
    """Add a check to the trace that every value it assigns to `storages` is finite, and that `also` is true."""
    changed = [storage for storage in trace.assigned() if storage in storages]
    candidates = {c: _candidates(trace.versions[c][0], trace.read(c)) for c in changed if dtypes.is_float(c.dtype)}
    trained = _optimizers_state(trace, candidates)
    bounds = Bounds(trace, {trace.versions[c][0]: [x for _, x in candidates[c]] for c in trained})
    bounded = [c for c in trained if c in trace.differentiated or all(bounds.follows(x) for _, x in candidates[c])]
    flags = [] if also is None else [also]
    flags += _within_bounds(trace, bounds, {storage: candidates.pop(storage) for storage in bounded})
    flags += _all_finite(trace, candidates)
    if flags:
        require(_all(flags), constant(0.0), NOT_FINITE)
    # The bounds assume ordinary old values. If a user assigned extreme ones, keep any element that would overflow.
    for storage in bounded:
        new, old = trace.read(storage), trace.versions[storage][0]
        trace.write(storage, where(apply("isfinite", new), new, old))


def _candidates(old: Tensor, x: Tensor, conditions: _Conditions = ()) -> _Candidates:
    """The new values that a variable may end with, each with its conditions. An update may be skipped or delayed."""
    node = (x := unaliased(x)).node
    if node and node.op is WHERE and not node.inputs[0].shape:
        flag, a, b = node.inputs
        return _candidates(old, a, (*conditions, (flag, True))) + _candidates(old, b, (*conditions, (flag, False)))
    return (
        [] if x is old or any(holds and _implies_finite(flag, x) for flag, holds in conditions) else [(conditions, x)]
    )


def _implies_finite(flag: Tensor, x: Tensor) -> bool:
    """Whether `flag` is a finiteness check that covers `x`, as loss scaling's covers the moving statistics."""
    return flag.node is not None and flag.node.op is ALL_FINITE and x in set(map(unaliased, flag.node.inputs))


def _optimizers_state(trace: Trace, storages: Collection[VariableStorage]) -> list[VariableStorage]:
    """The float32 weights among these variables, and those that their updates read."""
    needed = {trace.read(storage) for storage in storages if storage in trace.differentiated}
    for node in reversed(trace.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    found = [
        storage
        for storage in storages
        if not needed.isdisjoint(trace.versions[storage]) and storage not in trace.accumulators
    ]
    return [storage for storage in found if storage.dtype == "float32" and trace.read(storage).size > 1]


def _within_bounds(trace: Trace, bounds: Bounds, candidates: dict[VariableStorage, _Candidates]) -> Iterator[Tensor]:
    limits: dict[_Conditions, dict[Tensor, float]] = defaultdict(dict)
    for storage, own in candidates.items():
        for conditions, x in own:
            is_sum = storage in trace.differentiated and bounds.follows(x)
            limits[conditions][x] = _LARGEST_CHANGE if is_sum else float("inf")
    for conditions, group in limits.items():
        pairs = zip(bounds.of(list(group)), group.values(), strict=True)
        yield _under(conditions, _all([bound < limit for bound, limit in pairs]))


def _all_finite(trace: Trace, candidates: dict[VariableStorage, _Candidates]) -> Iterator[Tensor]:
    """Check new values directly. An existing infinity may stay, as in a running maximum that starts at -inf."""
    groups: dict[_Conditions, list[Tensor]] = defaultdict(list)
    for storage, own in candidates.items():
        for conditions, x in own:
            groups[conditions].append(
                x if storage in trace.accumulators else where(x == trace.versions[storage][0], 0, x)
            )
    for conditions, tensors in groups.items():  # a scalar's test fuses with its neighbours
        scalars = [apply("isfinite", x) for x in tensors if not x.ndim]
        yield _under(conditions, _all([*scalars, all_finite([x for x in tensors if x.ndim])]))


def _all(flags: list[Tensor]) -> Tensor:
    """AND the flags as a balanced tree. Most weights share their flags, so the compiler merges most of the pairs."""
    while len(flags) > 1:
        flags = [reduce(and_, flags[start : start + 2]) for start in range(0, len(flags), 2)]
    return flags[0]


def _under(conditions: _Conditions, flag: Tensor) -> Tensor:
    """`flag` if the conditions hold, else True. An accumulate-only step then drops the check with the update."""
    for condition, holds in conditions:
        flag = where(condition, flag, True) if holds else where(condition, True, flag)
    return flag
