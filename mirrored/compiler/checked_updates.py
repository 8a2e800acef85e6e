"""Checking the new values of variables for NaN without holding them in memory.

A check reads all its tensors in one kernel, and no variable may change before it has. So new values that it looked at,
such as moving averages and accumulated gradients, would all be in memory at once, beside the old ones. Here the check
gets one number for each, from a kernel that computes the value and reduces it. The update then computes it again.
"""

from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.compiler.layouts import Own, Sharded
from mirrored.compiler.walks import ancestors
from mirrored.graph.elementwise import CAST
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.reductions import ALL_FINITE, MAX_ABS
from mirrored.graph.shapes import RESHAPE, barrier_attrs
from mirrored.graph.tensor import Node, Tensor, constant

_CHECKS = (ALL_FINITE, MAX_ABS)
_LEAST_BYTES = 2 << 20  # writing and reading this many bytes takes as long as one more launch
_LEAST_BYTES_IF_SHORT = 16 << 10


def reduce_checked_updates(graph: Graph, is_memory_short: bool) -> Graph:
    """Give each check the largest magnitude of a large new value, in place of the value itself."""
    if not graph.has(*_CHECKS):
        return graph
    return _Reducer(graph, _LEAST_BYTES_IF_SHORT if is_memory_short else _LEAST_BYTES).run()


class _Reducer(GraphRewriter):
    def __init__(self, graph: Graph, least_bytes: int) -> None:
        super().__init__(graph)
        self.state = {x for x, slot in graph.sources.items() if slot.kind == "state" and x.nbytes >= least_bytes}
        self.updates = set[Tensor]()  # elementwise functions of those variables
        self.repeatable: dict[Tensor, Node] = {}  # the nodes that are cheap enough to compute twice
        self.order = {node: position for position, node in enumerate(graph.nodes)}

    def run(self) -> Graph:
        for node in self.graph.nodes:
            if node.op.is_elementwise and isinstance(self.graph.layouts.get(node.output), Sharded | None):
                self.note(node)
        gradients = self.checked_gradients()
        for node in self.graph.nodes:
            if node.op in _CHECKS:
                self.add_check(node)
            elif node.output in gradients:
                self.add_apart(node)
            else:
                self.nodes.append(node)
        return self.graph.with_nodes(self.nodes)

    def note(self, node: Node) -> None:
        y = node.output
        large = {x for x in node.inputs if x.size == y.size}
        if any(x in self.state or x in self.updates for x in large):
            self.updates.add(y)
        if y in self.updates or (y.size > 1 and len(large) <= 1 and not node.attrs.get("alone")):
            self.repeatable[y] = node

    def checked_gradients(self) -> set[Tensor]:
        """The checked tensors that an elementwise kernel makes for an update, as when it clips or adds gradients."""
        checked = {x for node in self.graph.nodes if node.op in _CHECKS for x in node.inputs}
        operands = {x for y in self.updates for x in self.repeatable[y].inputs if x.size == y.size}
        for y, node in reversed(self.repeatable.items()):
            operands.update(node.inputs if y in operands else ())
        computed = {node.output for node in self.graph.nodes if node.op.is_elementwise and node.output.size > 1}
        return (checked & operands & computed) - self.updates

    def add_apart(self, node: Node) -> None:
        """Add the node with a barrier after it. Otherwise the update would fuse with it, and run before the check."""
        y = node.output
        inner = self.add(node.op, node.inputs, self.graph.layouts.get(y), **node.attrs)
        self.nodes.append(Node(RESHAPE, (inner,), (y,), barrier_attrs(y)))
        self.repeatable.pop(y, None)

    def add_check(self, check: Node) -> None:
        copies = self.copied([x for x in check.inputs if x in self.updates])
        operands = tuple(self.peak(copies[x]) if x in self.updates else x for x in check.inputs)
        self.nodes.append(Node(check.op, operands, check.outputs, check.attrs))

    def copied(self, values: list[Tensor]) -> dict[Tensor, Tensor]:
        """Compute the values again. Barriers keep fusion from sharing this work with the update."""
        copies, layouts = dict[Tensor, Tensor](), self.graph.layouts
        for node in ancestors(values, self.repeatable.get, self.order):
            for x in node.inputs:
                if x not in copies and x.size > 1:
                    self.nodes.append(self.graph.new_barrier(x))
                    copies[x] = self.nodes[-1].output
            operands = (copies.get(x, x) for x in node.inputs)
            copies[node.output] = self.add(node.op, operands, layouts.get(node.output), **node.attrs)
        return copies

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude in each replica's part of `x`: NaN if it holds that, and 0 if it is empty."""
        layout, dtype = self.graph.layouts.get(x), "float64" if x.dtype == "float64" else "float32"
        wide = x if x.dtype == dtype else self.add(CAST, [x], layout, dtype=dtype)
        own = layout and Own()
        largest = self.add(
            PRIMITIVES["max"], [self.add(PRIMITIVES["abs"], [wide], layout)], own, axes=tuple(range(x.ndim))
        )
        return self.add(PRIMITIVES["maximum"], [largest, constant(0, dtype)], own)
