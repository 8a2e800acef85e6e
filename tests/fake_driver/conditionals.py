"""Graphs that are put together node by node, with loops and switches among the nodes."""

import ctypes
import struct

from tests.fake_driver.ordering import merged

_BODIES_OFFSET = 16  # of `phGraph_out`, in a conditional node's parameters


class Chain:
    """A graph whose nodes must each follow the one before. It can be launched as a `Capture` can."""

    def __init__(self):
        self.last, self.computations, self.own_accesses, self.bodies, self.handles = [], [], [], [], set()

    @property
    def accesses(self):
        return merged([*self.own_accesses, *(access for body in self.bodies for access in body.accesses)])

    def run(self):
        for compute in self.computations:
            compute()


class ConditionalNodes:
    """The calls of `Driver` for those."""

    def cuGraphCreate(self, flags):
        graph = self.make("CUgraph")
        self.captures[int(graph)] = Chain()
        return graph

    def cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        self.check_own(graph, context)
        self.captures[int(graph)].handles.add(handle := next(self.numbers))
        return self.real.CUgraphConditionalHandle(handle)

    def cuGraphAddChildGraphNode(self, graph, after, count, child):
        part = self.captures[int(child)]
        assert part.contexts <= {self.current}, "a conditional node's work must be in one context"
        return self._append(graph, after, count, part.accesses, part.computations)

    def cuGraphAddKernelNode(self, graph, after, count, parameters):
        self.check_own(parameters.func)
        assert self.names[int(parameters.func)] == "set_condition"
        arguments = ctypes.c_void_p.from_address(parameters.kernelParams).value
        handle, selector = struct.unpack("<2Q", ctypes.string_at(arguments, 16))

        def choose():
            self.conditions[handle] = int(self.machine.bytes_at(selector)[:4].view("int32")[0])

        return self._append(graph, after, count, [self.access(selector, 4, False)], [choose])

    def cuGraphAddNode(self, graph, after, edges, count, parameters):
        if self.machine.refuses_conditionals:
            return self.real.CUresult.CUDA_ERROR_NOT_SUPPORTED
        own, outer = parameters.conditional, self.captures[int(graph)]
        handle, is_loop = int(own.handle), own.type == self.real.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        self.check_own(own.ctx)
        outer.handles.remove(handle)  # it is this graph's, and serves one node
        graphs = [int(self.cuGraphCreate(0)) for _ in range(own.size)]
        bodies = [self.captures[body] for body in graphs]
        outer.bodies += bodies
        bodies[0].listed = listed = (ctypes.c_void_p * own.size)(*graphs)
        ctypes.c_void_p.from_address(own.getPtr() + _BODIES_OFFSET).value = ctypes.addressof(listed)

        def loop():
            while self.conditions.pop(handle):  # so each iteration must set it anew
                bodies[0].run()

        def switch():
            bodies[self.conditions.pop(handle)].run()

        return self._append(graph, after, count, [], [loop if is_loop else switch])

    cuGraphAddNode_v2 = cuGraphAddNode

    def _append(self, graph, after, count, accesses, computations):
        self.check_own(graph)
        chain = self.captures[int(graph)]
        assert [int(node) for node in after[:count]] == chain.last, "a node must follow the one before it"
        chain.own_accesses += accesses
        chain.computations += computations
        chain.last = [int(node := self.make("CUgraphNode"))]
        return node
