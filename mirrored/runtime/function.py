"""Tracing and compiling a Python function, once for each shape of its data."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mirrored import config, tree
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.compiler.garbage import without_collecting
from mirrored.compiler.graph import Graph
from mirrored.compiler.pipeline import finish
from mirrored.compiler.program import Program
from mirrored.compiler.recognition.trace import RecognizingTrace
from mirrored.devices import links
from mirrored.devices.device import Device, Placement
from mirrored.devices.interconnect import Topology
from mirrored.devices.memory import OutOfMemoryError, budget_of
from mirrored.graph import dtypes
from mirrored.graph.control.unrolling import with_unrolling_fallback
from mirrored.graph.handover import in_tail
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Tensor, as_tensor, unlink
from mirrored.graph.trace import Trace, active_trace, tracing
from mirrored.runtime import capacity
from mirrored.runtime.accumulating import AccumulatingStep
from mirrored.runtime.all_gather import AllGather
from mirrored.runtime.capacity import Room
from mirrored.runtime.eviction import load_with_eviction
from mirrored.runtime.faults import Faults
from mirrored.runtime.planner import planner_for
from mirrored.runtime.step import Step
from mirrored.runtime.step_cache import StepCache
from mirrored.runtime.tails import Tails, graph_of, has_tail
from mirrored.runtime.traced import Loadable, Traced
from mirrored.runtime.varying import SizeClasses, reserve_ahead


class Function:
    """A Python function, `body(data)`, that is traced and compiled for each shape of its data.

    It is written for the whole batch, and runs with one replica on each device of `where`.

    `data` is a nest of arrays, with the batch as axis 0, except in the leaves whose numbers are in `whole_inputs`.
    Functions that share a workspace must not run at the same time.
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
        self.workspace = workspace or Workspace(backend_for(self.placement.devices, self.placement.group))
        self.backend = self.workspace.backend
        self.workspace.users.add(self)
        self.faults = Faults()
        self.latest_specs: Any = None
        self._steps, self._sizes, self._tails = StepCache(), SizeClasses(), Tails()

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
        """Set the function to trace for the length of the block. Dropping it afterwards frees what it refers to."""
        self._body = body
        try:
            yield
        finally:
            del self._body

    def step_for(self, specs: Any) -> Step:
        """The step for a nest of tensors that give the data's shapes and dtypes."""
        key = config.current(), tree.form(specs), tuple((x.shape, x.dtype) for x in tree.flatten(specs))
        if (step := self._steps.get(key, self.workspace)) is None:
            self._sizes.add(sum(x.size for x in tree.flatten(specs)))
            step = self._steps.add(key, self._compile(specs))
        self.latest_specs = specs
        return step

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def forget_steps(self) -> None:
        """Unload the compiled steps to free their memory. They are compiled again when they are next needed."""
        self._steps.clear()

    def program_for(self, specs: Any, topology: Topology, rolled: bool = False) -> Program:
        """The step's program, for these devices or for others. It takes none of their memory.

        A `rolled` one cannot run, but is quicker to make if it has long loops.
        """
        program = planner_for(self._traced(specs, topology), self.workspace).best()
        return program if rolled else finish(program, topology)

    def loadable_for(self, specs: Any, topology: Topology) -> Loadable:
        traced = self._traced(specs, topology)
        return traced.loadable(planner_for(traced, self.workspace).best())

    @without_collecting()
    def _compile(self, specs: Any) -> Step:
        """Trace, plan and load a step, trying the programs that save memory in turn until one fits."""
        may_splice = self._sizes.are_varied and self._tails.suit(self.placement)
        traced, reached = self._traced(specs, as_head=may_splice), Counter[Hashable]()
        if has_tail(traced.trace):
            if step := self._load_spliced(traced):
                unlink(traced.trace.nodes)  # which is quicker than leaving them to the garbage collector
                return step
            traced = self._traced(specs)
        planner = planner_for(traced, self.workspace)
        for program in planner.programs():
            try:
                return self._load_making_room(traced.loadable(program), may_evict=planner.room.holds(program))
            except MemoryError as error:  # its traceback holds what was allocated, so it must go before any trial
                known = (error.device, error.needed - error.free) if isinstance(error, OutOfMemoryError) else None
            reached = Counter({known[0]: budget_of(known[0]).room() + known[1]} if known else {})
        self.workspace.clear()  # so that the trials of other batch sizes have all the memory
        fits_with = partial(self._fits_with, specs) if planner.room.holds_variables(program) else lambda _: False
        raise capacity.shortage(self.backend, program, traced.batch, reached, fits_with, partial(self._fits_on, specs))

    def _load_spliced(self, head: Traced) -> Step | None:
        """Load a head with a cached tail. None on any obstacle: compiling in one piece can deal with those."""
        if (program := self._tails.program(head)) and planner_for(head, self.workspace).room.holds(program):
            with suppress(MemoryError):
                return self._load(head.loadable(program), self.workspace)
        return None

    def _load_making_room(self, loadable: Loadable, may_evict: bool) -> Step:
        load = partial(self._load, loadable, self.workspace)
        sharded = [loadable.state[number] for number in loadable.program.sharded_state]
        return load_with_eviction(load, self.workspace, sharded) if may_evict else load()

    def _load(self, loadable: Loadable, workspace: Workspace) -> Step:
        """Bind a program to memory. If that fails, the workspace is left as it was."""
        grown, (program, state, returned, topology, accumulate_only, mark) = workspace.copy(), loadable
        if self._sizes.are_varied:
            reserve_ahead(grown, program)
        settings = replace(config.current(), may_time=self._sizes.may_time)
        rest = state, returned, grown, settings, AllGather(self.backend, topology, self.placement.all_reduce)
        step = AccumulatingStep(program, accumulate_only, *rest) if accumulate_only else Step(program, *rest)
        step.fingerprint = mark
        workspace.adopt(grown)
        for mirror in step.mirrors:
            mirror.workspaces.add(self.workspace)
        return step

    def _fits_with(self, specs: Any, batch: int) -> bool:
        """Whether this batch size would fit. Only loading the step shows how much scratch memory libraries want."""
        resized = {x: Tensor((batch, *x.shape[1:]), x.dtype) for x in self._batches(specs)}
        try:
            traced = self._traced(tree.map_structure(lambda x: resized.get(x, x), specs))
            step = self._load(traced.loadable(planner_for(traced, self.workspace).best()), self.workspace.copy())
        except (MemoryError, ValueError):  # the latter if the model takes only certain batch sizes
            return False
        left = Room.on(self.backend)
        return left.headroom(step.program) <= left.free

    def _fits_on(self, specs: Any, cards: int) -> bool:
        """Whether the step would fit on this many cards like the present ones."""
        traced = self._traced(specs, links.usable(self.placement, f"{cards}xpcie4"))
        return planner_for(traced, self.workspace).can_fit()

    def _batches(self, specs: Any) -> list[Tensor]:
        return [x for number, x in enumerate(tree.flatten(specs)) if x.shape and number not in self.whole_inputs]

    def _traced(self, specs: Any, topology: Topology | None = None, as_head: bool = False) -> Traced:
        topology, batch = topology or links.usable(self.placement), next(map(len, self._batches(specs)), 1)
        keeps_apart = not self.placement.sync_batch_norm and len(topology.names) > 1 and batch > 1
        trace, returned, graph = with_unrolling_fallback(
            self._tails.new_trace if as_head else lambda: RecognizingTrace(keeps_apart=keeps_apart),
            partial(self._trace, specs),
        )
        return Traced(trace, graph, returned, batch, topology, self.placement, self.backend.has_kernel)

    def _trace(self, specs: Any, trace: RecognizingTrace) -> tuple[Trace, Any, Graph]:
        inputs = [trace.placeholder(spec.shape, spec.dtype) for spec in tree.flatten(specs)]
        with tracing(trace):
            returned = self._body(tree.pack_like(specs, inputs))
            returned = tree.map_structure(lambda x: as_tensor(x) if isinstance(x, Operators) else x, returned)
            in_tail("faults", [], lambda: self.faults.guard(active_trace()))
            outputs = [leaf for leaf in tree.flatten(returned) if isinstance(leaf, Tensor)]
            graph = trace.finished(graph_of(trace, inputs, outputs))
        return trace, returned, replace(graph, whole_inputs=self.whole_inputs)
