"""A loop of a fixed length along sequences, and its gradient.

The node's operands are `carries` initial values, `sequences` tensors whose axis 0 has the `length`, and then tensors
that are the same in every step. The body gets the carries, one slice of each sequence, and those. It returns the next
carries, and then values that the node stacks along a new axis 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.autodiff import Gradients, downstream, gradients_of, unrounded, upstream
from mirrored.graph.control.body import Body, apply_effects
from mirrored.graph.control.residuals import worth_saving
from mirrored.graph.elementwise import full, or_zeros
from mirrored.graph.primitive import Kind, Primitive, Spec
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import reshaping
from mirrored.graph.subgraph import Subgraph, copy_nodes
from mirrored.graph.tensor import Array, Node, Tensor
from mirrored.graph.trace import active_trace

Tensors = list[Tensor]
# From the carries and one slice of each sequence, to the next carries and the values to stack.
ScanStep = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


def scan(step: ScanStep, init: Tensors, xs: Tensors, length: int, reverse: bool = False) -> tuple[Tensors, Tensors]:
    """Returns the last carries and the stacked values. `step` is traced once, and must keep the carries' specs."""
    return record_scan(trace_step(step, init, xs), init, xs, length, reverse)


def trace_step(step: ScanStep, init: Tensors, xs: Tensors) -> Body:
    def flat(*arguments: Tensor) -> Tensors:
        carries, ys = step(list(arguments[: len(init)]), list(arguments[len(init) :]))
        return [*carries, *ys]

    return Body(flat, [*init, *map(one_slice, xs)])


def one_slice(sequence: Tensor) -> Tensor:
    """A bare tensor with the shape and dtype of one step of the sequence."""
    return Tensor(sequence.shape[1:], sequence.dtype)


def record_scan(body: Body, init: Tensors, xs: Tensors, length: int, reverse: bool) -> tuple[Tensors, Tensors]:
    """Record a scan of a traced body. Variables that it assigns become carries, and its checks stacked values."""
    trace, count, storages = active_trace(), len(init), body.written
    inputs = [*body.arguments[:count], *body.before(storages), *body.arguments[count:]]
    subgraph, captured = body.close(
        inputs, [*body.results[:count], *body.after(storages), *body.results[count:], *body.checks]
    )
    operands = [*init, *map(trace.read, storages), *xs, *captured]
    attrs = {"carries": count + len(storages), "sequences": len(xs), "length": length, "reverse": reverse}
    outputs = trace.record(SCAN, operands, bodies=(subgraph,), **attrs).outputs if subgraph.results else ()
    last, values, ys, checks = in_groups(outputs, count, len(storages), len(body.results) - count)
    apply_effects([body], dict(zip(storages, values, strict=True)), [reduce("max", worst) for worst in checks])
    return last, ys


def in_groups(items: Sequence[Any], *sizes: int) -> list[list[Any]]:
    """Consecutive groups of these sizes, and then one with the rest."""
    remaining = iter(items)
    return [*(list(islice(remaining, size)) for size in sizes), list(remaining)]


def _specs(*operands: Tensor, bodies: Sequence[Subgraph], carries: int, length: int, **_: Any) -> list[Spec]:
    results = bodies[0].results
    return [(y.shape if n < carries else (length, *y.shape), y.dtype) for n, y in enumerate(results)]


def _evaluate(
    *arrays: Array, bodies: Sequence[Subgraph], carries: int, sequences: int, length: int, reverse: bool
) -> tuple[Array, ...]:
    (values, xs, fixed), ys = in_groups(arrays, carries, sequences), {}
    for t in reversed(range(length)) if reverse else range(length):
        values, ys[t] = in_groups(bodies[0].evaluate(*values, *(np.asarray(x[t]) for x in xs), *fixed), carries)
    return *values, *map(np.stack, zip(*(ys[t] for t in range(length)), strict=True))


class _Gradient:
    """The gradient of a scan, as a reversed scan. Each step redoes the cheap forward work, and differentiates it.

    It carries the gradients of the carries, and the running sums of those of the operands that never change.
    """

    def __init__(self, node: Node, given: Gradients, wanted: Sequence[bool]) -> None:
        self.node, self.given, self.body = node, given, node.attrs["bodies"][0]
        self.carries, self.sequences = node.attrs["carries"], node.attrs["sequences"]
        self.active = self._active_inputs(wanted)
        by_role = in_groups(range(len(node.inputs)), self.carries, self.sequences)
        self.carried, self.stacked, self.summed = ([n for n in role if self.active[n]] for role in by_role)
        self.seeded = [n for n in range(self.carries, len(given)) if given[n] is not None]
        self.saved = worth_saving(self.body, self.carries + self.sequences)

    def _active_inputs(self, wanted: Sequence[bool]) -> list[bool]:
        """For each input, whether it is on a path from a wanted operand to a result that has a gradient."""
        body = self.body
        starts, ends = body.inputs[: self.carries], body.results[: self.carries]
        sources = {x for x, is_wanted in zip(body.inputs, wanted, strict=True) if is_wanted}
        varying = _across_steps(lambda tensors: downstream(body.nodes, tensors), sources, ends, starts)
        targets = {y for y, g in zip(body.results, self.given, strict=True) if g is not None}
        reaching = _across_steps(lambda tensors: upstream(body.nodes, tensors), targets, starts, ends)
        return [
            x in varying and (x in reaching or (n < self.carries and self.given[n] is not None))
            for n, x in enumerate(body.inputs)
        ]

    def of_operands(self) -> Gradients:
        node, attrs = self.node, self.node.attrs
        if not any(self.active):
            return [None] * len(node.inputs)
        residuals = _also_stacking(node, [*self.body.inputs[: self.carries], *self.saved])
        seeds = [g for g in self.given[self.carries :] if g is not None]
        xs = [*residuals, *node.inputs[self.carries : self.carries + self.sequences], *seeds]
        init = [or_zeros(self.given[n], node.inputs[n]) for n in self.carried]
        init += [full(node.inputs[n].shape, 0, dtypes.widened(node.inputs[n].dtype)) for n in self.summed]
        last, stacks = scan(self._step, init, xs, attrs["length"], not attrs["reverse"])
        found = dict(zip([*self.carried, *self.summed, *self.stacked], [*last, *stacks], strict=True))
        return [found.get(n) for n in range(len(node.inputs))]

    def _step(self, carried: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        upstream_gradients, sums = in_groups(carried, len(self.carried))
        history, saved, xs, seeds = in_groups(slices, self.carries, len(self.saved), self.sequences)
        operands = [*history, *xs, *self.node.inputs[self.carries + self.sequences :]]
        given = dict(zip([*self.carried, *self.seeded], [*upstream_gradients, *seeds], strict=True))
        copies: dict[Tensor, Tensor] = {}

        def forward(*inputs: Tensor) -> Tensors:
            copies.update(zip(self.body.inputs, inputs, strict=True))
            copy_nodes(self.body.nodes, copies)
            return [copies.get(y, y) for y in self.body.results]

        found = gradients_of(forward, operands, [given.get(n) for n in range(len(self.given))], self.active)
        _read_back({copies[y]: value for y, value in zip(self.saved, saved, strict=True)})
        carries, terms, ys = ([or_zeros(found[n], operands[n]) for n in role] for role in self._roles)
        return [*carries, *(total + unrounded(g, total.dtype) for total, g in zip(sums, terms, strict=True))], ys

    @property
    def _roles(self) -> tuple[list[int], ...]:
        return self.carried, self.summed, self.stacked


def _across_steps(
    reach: Callable[[set[Tensor]], set[Tensor]],
    tensors: set[Tensor],
    exits: Sequence[Tensor],
    entries: Sequence[Tensor],
) -> set[Tensor]:
    """All that `reach` gets to from the tensors, if each of the exits leads on to its entry in the next step."""
    while True:
        reached = reach(tensors)
        more = {entry for exit_, entry in zip(exits, entries, strict=True) if exit_ in reached} - tensors
        if not more:
            return reached
        tensors = tensors | more


def _also_stacking(node: Node, values: Tensors) -> Tensors:
    """Give a scan further results, for these tensors of its body. The compiler drops those that go unused."""
    body, length = node.attrs["bodies"][0], node.attrs["length"]
    stacks = [Tensor((length, *x.shape), x.dtype, origin=node.output.origin) for x in values]
    for stack in stacks:
        stack.node = node
    node.attrs = node.attrs | {"bodies": (replace(body, results=[*body.results, *values]),)}
    node.outputs += tuple(stacks)
    return stacks


def _read_back(saved: dict[Tensor, Tensor]) -> None:
    """In the active trace, define these tensors as their saved values, in place of computing them."""
    nodes = active_trace().nodes
    nodes[:] = [
        each
        for node in nodes
        for each in ([reshaping(saved[y], y) for y in node.outputs] if node.output in saved else [node])
    ]


SCAN = Primitive(
    "scan",
    Kind.CONTROL,
    _specs,
    _evaluate,
    vjp=lambda node, given, wanted: _Gradient(node, given, wanted).of_operands(),
    takes_huge_tensors=True,
)
