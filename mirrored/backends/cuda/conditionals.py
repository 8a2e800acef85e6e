"""A program's loops and branches as conditional nodes of one graph, so that the card makes each choice by itself."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mirrored.backends import spans
from mirrored.backends.branching import BranchingProgram
from mirrored.backends.cuda import driver
from mirrored.backends.cuda.driver import Context, CudaGraph, GraphExec, Stream
from mirrored.backends.cuda.executable import Executable, joined, load_sources
from mirrored.backends.cuda.launches import pack, source_of
from mirrored.compiler.program import BasicBlock, Program
from mirrored.devices import cards

_FIRST_DRIVER = 12080  # the first with conditional nodes for both loops and switches

Parts = Mapping[int, Executable]  # by the number of the basic block


def can_hold(program: Program, queues: Sequence[Stream]) -> bool:
    """Whether conditional nodes can run the program: all its work must be on one card, and none on the host."""
    context = queues[0].context
    is_one_card = context.primary is context and all(queue.context is context for queue in queues)
    needs_host = any(instruction.primitive.runs_on_host for instruction in program.instructions)
    return is_one_card and not needs_host and (cards.driver_version() or 0) >= _FIRST_DRIVER


class ConditionalProgram:
    """A program with loops or branches, as one CUDA graph. `parts` are its basic blocks that have instructions.

    `by_host` runs the blocks from the host instead, if the driver refuses the graph or if the run is being timed.
    """

    def __init__(
        self, program: Program, parts: Sequence[Executable], by_host: BranchingProgram, queues: Sequence[Stream]
    ) -> None:
        self._by_host, self._queues = by_host, queues
        numbers = (number for number, block in enumerate(program.basic_blocks) if block.positions)
        try:
            self._graph: GraphExec | None = self._build(program.basic_blocks, dict(zip(numbers, parts, strict=True)))
        except driver.CudaError:
            self._graph = None

    def _build(self, blocks: Sequence[BasicBlock], parts: Parts) -> GraphExec:
        context = self._queues[0].context
        load_sources(context, [source_of("condition.cu")])
        with driver.exclusive:
            graph = CudaGraph(context, context.call(driver.bindings().cuGraphCreate, 0))
            _Chain(context, graph.handle, blocks, parts, self._by_host.selector.address).add_blocks(0, len(blocks))
            return GraphExec(graph)

    def run(self) -> None:
        if self._graph is None or spans.recorder.get() is not None:
            self._by_host.run()
        else:
            with joined(self._queues) as first:
                first.replay(self._graph)


class _Chain:
    """Adds nodes to a graph, or to the body of a conditional node, each after the one before."""

    def __init__(self, context: Context, graph: Any, blocks: Sequence[BasicBlock], parts: Parts, selector: int) -> None:
        self._context, self._graph, self._blocks, self._parts, self._selector = context, graph, blocks, parts, selector
        self._api, self._last = driver.bindings(), list[Any]()

    def add_blocks(self, number: int, stop: int) -> None:
        """Add the basic blocks from `number` up to `stop`. Bodies and branches follow the block that chooses."""
        while number < stop:
            if number in self._parts:
                part = self._parts[number].as_graph()  # which the driver copies
                self._add(self._api.cuGraphAddChildGraphNode, len(self._last), part.handle)
            successors = self._blocks[number].successors
            if len(successors) < 2 or number == stop - 1:  # the end of a loop's body is that loop's to handle
                number += 1
            elif successors[0] == number + 1:
                number = self._add_switch(successors)
            else:
                number = self._add_while(*successors)

    def _add_while(self, after: int, first: int) -> int:
        handle, (body,) = self._add_conditional(self._api.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE, 1)
        body.add_blocks(first, after)
        body._add_choice(handle)
        return after

    def _add_switch(self, starts: Sequence[int]) -> int:
        (after,) = self._blocks[starts[1] - 1].successors
        _, bodies = self._add_conditional(self._api.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_SWITCH, len(starts))
        for body, start, stop in zip(bodies, starts, (*starts[1:], after), strict=True):
            body.add_blocks(start, stop)
        return after

    def _add_conditional(self, kind: Any, bodies: int) -> tuple[Any, list["_Chain"]]:
        """Add a conditional node. Returns the handle through which a kernel sets it, and its bodies."""
        api, context = self._api, self._context
        handle = context.call(api.cuGraphConditionalHandleCreate, self._graph, context.handle, 0, 0)
        self._add_choice(handle)
        parameters = api.CUgraphNodeParams()
        parameters.type, own = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, parameters.conditional
        own.handle, own.type, own.size, own.ctx = handle, kind, bodies, context.handle
        add_node = getattr(api, "cuGraphAddNode_v2", None) or api.cuGraphAddNode  # its name in CUDA 13
        self._add(add_node, None, len(self._last), parameters)
        return handle, [_Chain(context, body, self._blocks, self._parts, self._selector) for body in own.phGraph_out]

    def _add_choice(self, handle: Any) -> None:
        """Add the kernel that copies the selector into a conditional node's handle."""
        parameters = self._api.CUDA_KERNEL_NODE_PARAMS()
        pointers = driver.KernelParameters(int(handle).to_bytes(8, "little") + pack(self._selector), bytes(8))
        parameters.func = self._context.kernel(source_of("condition.cu"), "set_condition").handle
        parameters.kernelParams = ctypes.addressof(pointers)
        parameters.gridDimX = parameters.gridDimY = parameters.gridDimZ = 1
        parameters.blockDimX = parameters.blockDimY = parameters.blockDimZ = 1
        self._add(self._api.cuGraphAddKernelNode, len(self._last), parameters)

    def _add(self, add_node: Callable[..., Any], *arguments: Any) -> None:
        self._last = [self._context.call(add_node, self._graph, self._last, *arguments)]
