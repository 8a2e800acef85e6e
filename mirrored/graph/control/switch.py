"""A choice among branches, of which only one runs. The node's first operand is that branch's number."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from mirrored.graph import dtypes
from mirrored.graph.autodiff import Gradients, gradients_of, unrounded, upstream
from mirrored.graph.control.body import NO_FAULT, Body, apply_effects, operand_for
from mirrored.graph.control.scan import in_groups
from mirrored.graph.elementwise import cast, or_zeros, where
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import active_trace, tracing

_CHEAP_ELEMENTS = 1 << 20  # a GPU computes so many in less time than the host takes to choose a branch
_CHEAP_OPS_PER_RESULT = 16  # and so much arithmetic hides behind the writing of a result


def switch(index: Tensor, branches: Sequence[Callable[[], Sequence[Tensor]]]) -> list[Tensor]:
    """The results of `branches[index]()`, for an int32 scalar in range. All must give the same shapes."""
    return record_switch(index, list(map(Body, branches)))


def record_switch(index: Tensor, bodies: Sequence[Body]) -> list[Tensor]:
    """Record a switch of traced bodies. Each takes what any of them uses, and returns what any assigns or checks."""
    storages = list(dict.fromkeys(storage for body in bodies for storage in body.written))
    results = [
        [*own, *body.after(storages), *_checks(body, bodies)]
        for body, own in zip(bodies, _promoted_results(bodies), strict=True)
    ]
    if not results[0]:
        return []
    captures = [body.captures((), own) for body, own in zip(bodies, results, strict=True)]
    operands = {key: operand_for(key) for own in captures for key in own}
    subgraphs = tuple(
        Subgraph([_unused(index), *(own.get(key, _unused(x)) for key, x in operands.items())], body.trace.nodes, ys)
        for body, own, ys in zip(bodies, captures, results, strict=True)
    )
    # No gradient passes through an assignment. With `where`, the check for NaN can see an optimizer's formulas.
    if not bodies[0].results and is_cheap(subgraphs):
        outputs: Sequence[Tensor] = select_among_all(index, *operands.values(), bodies=subgraphs)
    else:
        outputs = active_trace().record(SWITCH, [index, *operands.values()], bodies=subgraphs).outputs
    chosen, values, checks = in_groups(outputs, len(bodies[0].results), len(storages))
    apply_effects(bodies, dict(zip(storages, values, strict=True)), checks)
    return chosen


def _promoted_results(bodies: Sequence[Body]) -> list[list[Tensor]]:
    columns = zip(*(body.results for body in bodies), strict=True)
    common = [reduce(dtypes.promote, (y.dtype for y in column)) for column in columns]
    promoted = []
    for body in bodies:
        with tracing(body.trace):
            promoted.append(list(map(cast, body.results, common)))
    return promoted


def _checks(taken: Body, bodies: Sequence[Body]) -> list[Tensor]:
    return [worst if body is taken else NO_FAULT for body in bodies for worst in body.checks]


def _unused(operand: Tensor) -> Tensor:
    return Tensor(operand.shape, operand.dtype)


def is_cheap(bodies: Sequence[Subgraph]) -> bool:
    """Whether running all the branches costs less than a real branch, which may wait for the host."""
    work = [node for body in bodies for node in body.nodes if not node.op.is_view and node.op.kind is not Kind.ALIAS]
    if not all(node.op.is_fusible or node.op.kind is Kind.LIGHT for node in work):
        return False
    elements = sum(max(x.size for x in (*node.inputs, *node.outputs)) for node in work)
    return elements <= max(_CHEAP_ELEMENTS, _CHEAP_OPS_PER_RESULT * sum(y.size for y in bodies[0].results))


def select_among_all(*operands: Tensor, bodies: Sequence[Subgraph]) -> list[Tensor]:
    """Run every branch, and keep one's results. Differentiating this could make NaN from a branch that is not taken."""
    chosen = bodies[0].inline(*operands)
    for number, body in enumerate(bodies[1:], 1):
        chosen = list(map(partial(where, operands[0] == number), body.inline(*operands), chosen))
    return chosen


def _gradient(node: Node, given: Gradients, wanted: Sequence[bool]) -> Gradients:
    """A switch with the same index. Its branches redo the forward ones, so nothing is saved for those not taken."""
    bodies, active = node.attrs["bodies"], [False] * len(wanted)
    for body in bodies:
        reaching = upstream(body.nodes, (y for y, g in zip(body.results, given, strict=True) if g is not None))
        active = [a or (w and x in reaching) for a, w, x in zip(active, wanted, body.inputs, strict=True)]

    def backward(body: Subgraph) -> list[Tensor]:
        found = zip(gradients_of(body.inline, node.inputs, given, active), node.inputs, active, strict=True)
        return [_widened(or_zeros(g, x), x) for g, x, is_active in found if is_active]

    gradients = iter(switch(node.inputs[0], [partial(backward, body) for body in bodies]))
    return [next(gradients) if is_active else None for is_active in active]


def _widened(gradient: Tensor, operand: Tensor) -> Tensor:
    """The gradient in at least float32. The operand may be a weight's 16-bit copy, whose gradient is not rounded."""
    return unrounded(gradient, dtypes.widened(operand.dtype))


SWITCH = Primitive(
    "switch",
    Kind.CONTROL,
    infer=lambda *operands, bodies: [(y.shape, y.dtype) for y in bodies[0].results],
    evaluate=lambda *arrays, bodies: bodies[int(arrays[0])].evaluate(*arrays),
    vjp=_gradient,
    takes_huge_tensors=True,
)
