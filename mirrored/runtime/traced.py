"""A function's trace for one shape of its data, and compiling that for some replicas."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mirrored import tree
from mirrored.compiler.accumulation import only_accumulating
from mirrored.compiler.garbage import without_collecting
from mirrored.compiler.graph import Graph
from mirrored.compiler.pipeline import finish, lay_out, optimize
from mirrored.compiler.policy import MemoryPolicy
from mirrored.compiler.primitives import STORE
from mirrored.compiler.program import Program, Slot
from mirrored.devices.device import Placement
from mirrored.devices.interconnect import Topology
from mirrored.graph import dtypes
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import Trace
from mirrored.runtime.accumulating import AccumulateOnly
from mirrored.runtime.fingerprints import fingerprint


class Loadable(NamedTuple):
    """A finished program, and all else that loading it as a `Step` needs."""

    program: Program
    state: list[Any]
    returned: Any
    topology: Topology
    accumulate_only: AccumulateOnly | None
    fingerprint: str


@dataclass(frozen=True)
class Traced:
    """A function's graph for one shape of its data, and the replicas to compile it for."""

    trace: Trace
    graph: Graph
    returned: Any
    batch: int
    topology: Topology
    placement: Placement
    has_kernel: Callable[[Node], bool]

    @property
    def state(self) -> list[Any]:
        """The storages of its variables, by the numbers of their slots."""
        return list(self.trace.versions)

    @without_collecting()
    def compile(self, policy: MemoryPolicy) -> Program:
        where = self.batch, self.topology, self.placement
        return lay_out(optimize(self.graph, *where, self.has_kernel, policy), *where, policy)

    def loadable(self, program: Program) -> Loadable:
        """Finish one of the programs that `compile` gave, so that it can be loaded."""
        bare = tree.map_structure(lambda x: Tensor(x.shape, x.dtype) if isinstance(x, Tensor) else x, self.returned)
        light = self._accumulate_only(program.policy)
        mark = fingerprint(self.graph, program) if self.topology._spans_processes else ""
        return Loadable(finish(program, self.topology), self.state, bare, self.topology, light, mark)

    def _accumulate_only(self, policy: MemoryPolicy) -> AccumulateOnly | None:
        """The accumulate-only program, if the step accumulates gradients.

        There is none if an optimizer is applied twice in a step, since its counter then does not predict the updates.
        """
        cycles: dict[Any, int] = {cycle.counter: cycle.steps for cycle in self.trace.cycles}
        if not cycles or len(cycles) < len(self.trace.cycles):
            return None
        light = replace(self, graph=only_accumulating(self.graph, {cycle.due for cycle in self.trace.cycles}))
        return AccumulateOnly(finish(light.compile(policy), self.topology), list(cycles.items()))


def as_graph(trace: Trace, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    """Finish the trace with the stores of its outputs and of the variables that it assigns."""

    def store(x: Tensor, slot: Slot) -> Node:
        return trace.record(STORE, [x], slot=slot)

    sources = {x: Slot("input", number) for number, x in enumerate(inputs)}
    results = tuple(store(x, Slot("output", number)).output for number, x in enumerate(outputs))
    for number, (storage, versions) in enumerate(trace.versions.items()):
        sources[versions[0]] = Slot("state", number, storage.dtype)
        if len(versions) > 1:
            store(versions[-1], sources[versions[0]])
    weights, accumulators = (
        frozenset(number for number, storage in enumerate(trace.versions) if storage in storages)
        for storages in (trace.differentiated, {c for c in trace.accumulators if c.dtype not in dtypes.HALF_PRECISION})
    )
    return Graph(trace.nodes, sources, weights, accumulators, results)
