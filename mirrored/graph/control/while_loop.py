"""A loop that goes on while its condition holds.

The node's operands are `carries` initial values, the first of which is the condition, and then tensors that are the
same in every iteration. The body gets them all, and returns the next carries. `limit`, unless it is None, is a number
of iterations by which the condition is sure to have failed.
"""

from collections.abc import Sequence
from functools import partial

from mirrored.graph.autodiff import Gradients, gradients_of
from mirrored.graph.control.body import NO_FAULT, Body, apply_effects
from mirrored.graph.control.scan import Tensors, in_groups, scan
from mirrored.graph.control.switch import switch
from mirrored.graph.elementwise import apply, cast
from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.tensor import Array, Node, Tensor
from mirrored.graph.trace import active_trace, tracing


def record_while(body: Body, init: Tensors, limit: int | None) -> Tensors:
    """Record a loop, and return its last carries. The variables that it assigns and its checks are carried too."""
    trace, storages = active_trace(), body.written
    so_far = [body.trace.placeholder((), NO_FAULT.dtype) for _ in body.checks]
    with tracing(body.trace):
        worst = list(map(partial(apply, "maximum"), so_far, body.checks))
    inputs = [*body.arguments, *body.before(storages), *so_far]
    subgraph, captured = body.close(inputs, [*body.results, *body.after(storages), *worst])
    operands = [*init, *map(trace.read, storages), *[NO_FAULT] * len(worst), *captured]
    node = trace.record(WHILE, operands, bodies=(subgraph,), carries=len(inputs), limit=limit)
    last, values, checks = in_groups(node.outputs, len(init), len(storages))
    apply_effects([body], dict(zip(storages, values, strict=True)), checks)
    return last


def _evaluate(*arrays: Array, bodies: Sequence[Subgraph], carries: int, limit: int | None) -> tuple[Array, ...]:
    values = arrays[:carries]
    while values[0]:
        values = bodies[0].evaluate(*values, *arrays[carries:])
    return values


def _as_scan(*operands: Tensor, bodies: Sequence[Subgraph], carries: int, limit: int) -> Tensors:
    """The loop as `limit` steps, which do nothing once the condition fails. A scan can save each step's values."""
    init, fixed = in_groups(operands, carries)

    def step(values: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        return switch(cast(values[0], "int32"), [lambda: values, lambda: bodies[0].inline(*values, *fixed)]), []

    return scan(step, init, [], limit)[0]


def _gradient(node: Node, given: Gradients, wanted: Sequence[bool]) -> Gradients:
    if node.attrs["limit"] is None:
        raise ValueError(
            "A gradient through a loop whose length depends on data needs memory for each iteration. "
            "Give `while_loop` an integer `maximum_iterations`, or put `ops.stop_gradient` on the loop's results."
        )
    return gradients_of(partial(_as_scan, **node.attrs), node.inputs, given, wanted)


WHILE = Primitive(
    "while",
    Kind.CONTROL,
    infer=lambda *operands, bodies, **_: [(y.shape, y.dtype) for y in bodies[0].results],
    evaluate=_evaluate,
    vjp=_gradient,
    takes_huge_tensors=True,
)
