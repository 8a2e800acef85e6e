"""Tracing and compiling a Python function, once for each shape of its data."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mirrored import config, tree
from mirrored.backends import backend_for
from mirrored.backends.base import NoKernelError, Workspace
from mirrored.compiler.accumulation import only_accumulating
from mirrored.compiler.graph import Graph
from mirrored.compiler.pipeline import compile_graph
from mirrored.compiler.primitives import STORE
from mirrored.compiler.program import ARENA, Program, Slot
from mirrored.devices import links
from mirrored.devices.device import Device, Placement
from mirrored.devices.interconnect import Topology
from mirrored.devices.memory import OutOfMemoryError
from mirrored.graph import dtypes
from mirrored.graph.control.unrolling import with_unrolling_fallback
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Node, Tensor, as_tensor
from mirrored.graph.trace import Trace, tracing
from mirrored.runtime import capacity
from mirrored.runtime.accumulating import AccumulatingStep, Lull
from mirrored.runtime.all_gather import AllGather
from mirrored.runtime.faults import Faults
from mirrored.runtime.fingerprints import fingerprint
from mirrored.runtime.step import Step

_MOST_STEPS = 32


class _Plan(NamedTuple):
    program: Program
    state: list[Any]
    returned: Any
    batch: int
    topology: Topology
    lull: Lull | None
    fingerprint: str


class Function:
    """`body(data)` for the whole batch, run on one replica for each device of `where`.

    `data` is a nest of arrays, with the batch as axis 0, except in the leaves whose numbers are in `whole_inputs`.
    Functions that share a workspace must take turns.
    """

    def __init__(
        self,
        body: Callable[[Any], Any],
        where: Placement | tuple[Device, ...],
        workspace: Workspace | None = None,
        whole_inputs: frozenset[int] = frozenset(),
    ):
        self._body, self.whole_inputs = body, whole_inputs
        self.placement = where if isinstance(where, Placement) else Placement(where)
        self.workspace = workspace or Workspace(backend_for(self.placement.devices, self.placement.team))
        self.backend = self.workspace.backend
        self.faults = Faults()
        self.latest_specs: Any = None
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()

    def __call__(self, data: Any) -> Any:
        """Run once, and wait for the results."""
        arrays = [np.asarray(leaf) for leaf in tree.flatten(data)]
        step = self.step_for(tree.pack_like(data, (Tensor(a.shape, dtypes.standardize(a.dtype)) for a in arrays)))
        step.write_inputs(arrays)
        step.run()
        self.faults.raise_first()
        return step.results()

    @contextmanager
    def using(self, body: Callable[[Any], Any]) -> Iterator[None]:
        """Trace `body` inside, and let go of it afterwards, with whatever it refers to."""
        self._body = body
        try:
            yield
        finally:
            del self._body

    def step_for(self, specs: Any) -> Step:
        """The step for a nest of tensors that give the data's shapes and dtypes."""
        key = config.current(), tree.form(specs), tuple((x.shape, x.dtype) for x in tree.flatten(specs))
        if key not in self._steps:
            if len(self._steps) == _MOST_STEPS:
                self._steps.popitem(last=False)
            self._steps[key] = self._compile(specs)
            self._drop_outgrown(self._steps[key])
        self._steps.move_to_end(key)
        self.latest_specs = specs
        return self._steps[key]

    def _drop_outgrown(self, newest: Step) -> None:
        """Steps keep the arenas that the workspace has outgrown. Drop them once those outweigh the present one."""
        arena = newest.blocks[0, ARENA]
        outgrown = {key: block for key, old in self._steps.items() if (block := old.blocks[0, ARENA]) is not arena}
        if sum({id(block): block.nbytes for block in outgrown.values()}.values()) > arena.nbytes:
            self.backend.synchronize()
            for key in outgrown:
                del self._steps[key]

    def program_for(self, specs: Any, topology: Topology, rolled: bool = False) -> Program:
        """The step's program, for these devices or for others. It takes none of their memory."""
        return self._plan(specs, topology, rolled).program

    def _compile(self, specs: Any) -> Step:
        plan = self._plan(specs)
        try:
            return self._load(plan, self.workspace)
        except NoKernelError:  # this time the primitive is decomposed
            return self._compile(specs)
        except MemoryError as error:  # its traceback holds what was allocated, so it must go before any trial
            known = (error.device, error.needed - error.free) if isinstance(error, OutOfMemoryError) else None
        reached = Counter({known[0]: capacity.room(self.backend)[known[0]] + known[1]} if known else {})
        raise capacity.shortage(self.backend, plan.program, plan.batch, reached, partial(self._room_with, specs))

    def _load(self, plan: _Plan, workspace: Workspace) -> Step:
        """A failure leaves the workspace as it was."""
        grown = workspace.copy()
        all_gather = AllGather(self.backend, plan.topology, self.placement.all_reduce)
        rest = plan.state, plan.returned, grown, config.current(), all_gather
        step = AccumulatingStep(plan.program, plan.lull, *rest) if plan.lull else Step(plan.program, *rest)
        step.fingerprint = plan.fingerprint
        workspace.adopt(grown)
        return step

    def _room_with(self, specs: Any, batch: int) -> tuple[Program, Counter[Device]]:
        resized = {x: Tensor((batch, *x.shape[1:]), x.dtype) for x in self._batches(specs)}
        step = self._load(self._plan(tree.map_structure(lambda x: resized.get(x, x), specs)), self.workspace.copy())
        return step.program, capacity.room(self.backend)

    def _batches(self, specs: Any) -> list[Tensor]:
        return [x for number, x in enumerate(tree.flatten(specs)) if x.shape and number not in self.whole_inputs]

    def _plan(self, specs: Any, topology: Topology | None = None, rolled: bool = False) -> _Plan:
        topology, batch = topology or links.usable(self.placement), next(map(len, self._batches(specs)), 1)
        keeps_apart = not self.placement.sync_batch_norm and len(topology.names) > 1 and batch > 1
        trace, returned, graph = with_unrolling_fallback(
            lambda: Trace(keeps_apart=keeps_apart), partial(self._trace, specs)
        )

        def build(graph: Graph) -> Program:
            return compile_graph(graph, batch, topology, self.placement, self.backend.has_kernel, rolled)

        bare = tree.map_structure(lambda x: Tensor(x.shape, x.dtype) if isinstance(x, Tensor) else x, returned)
        program = build(graph)
        lull = None if topology._nodes else _lull(trace, graph, build)  # workers exchange in every step
        mark = fingerprint(graph, program) if topology._nodes else ""
        return _Plan(program, list(trace.versions), bare, batch, topology, lull, mark)

    def _trace(self, specs: Any, trace: Trace) -> tuple[Trace, Any, Graph]:
        inputs = [trace.placeholder(spec.shape, spec.dtype) for spec in tree.flatten(specs)]
        with tracing(trace):
            returned = self._body(tree.pack_like(specs, inputs))
            returned = tree.map_structure(lambda x: as_tensor(x) if isinstance(x, Operators) else x, returned)
            self.faults.guard(trace)
            outputs = [leaf for leaf in tree.flatten(returned) if isinstance(leaf, Tensor)]
            return trace, returned, replace(_graph(trace, inputs, outputs), whole_inputs=self.whole_inputs)


def _lull(trace: Trace, graph: Graph, build: Callable[[Graph], Program]) -> Lull | None:
    """None, too, if an optimizer is applied twice in a step, since its counter then no longer tells."""
    cycles: dict[Any, int] = {cycle.counter: cycle.steps for cycle in trace.cycles}
    if not cycles or len(cycles) < len(trace.cycles):
        return None
    return Lull(build(only_accumulating(graph, {cycle.due for cycle in trace.cycles})), list(cycles.items()))


def _graph(trace: Trace, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    def store(x: Tensor, slot: Slot) -> Node:
        return trace.record(STORE, [x], slot=slot)

    sources = {x: Slot("input", number) for number, x in enumerate(inputs)}
    results = tuple(store(x, Slot("output", number)).output for number, x in enumerate(outputs))
    for number, (cell, versions) in enumerate(trace.versions.items()):
        sources[versions[0]] = Slot("state", number, cell.dtype)
        if len(versions) > 1:
            store(versions[-1], sources[versions[0]])
    weights, accumulators = (
        frozenset(number for number, cell in enumerate(trace.versions) if cell in cells)
        for cells in (trace.differentiated, {c for c in trace.accumulators if c.dtype not in dtypes.HALVES})
    )
    return Graph(trace.nodes, sources, weights, accumulators, results)
