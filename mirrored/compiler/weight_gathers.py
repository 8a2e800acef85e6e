"""Using variables that are kept in shards: each is gathered just ahead of a use, and freed after it.

The backward pass gathers it again, as it does whatever is made from it alone, such as a transposed kernel.
"""

from collections import defaultdict
from dataclasses import replace

from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.compiler.layouts import Sharded
from mirrored.compiler.primitives import ALL_GATHER, STORE
from mirrored.graph.shapes import CONCATENATE, PAD, RESHAPE
from mirrored.graph.tensor import Node, Tensor

MOST_IDLE_NODES = 2  # for how many heavy nodes a gathered variable is kept for another use


def gather_weights(graph: Graph) -> Graph:
    """Insert an all-gather ahead of each use of a sharded variable that needs it whole."""
    return _Gatherer(graph).run()


class _Gatherer(GraphRewriter):
    def __init__(self, graph: Graph) -> None:
        self.whole = {
            x: slot
            for x, slot in graph.sources.items()
            if slot.kind == "state" and slot.number in graph.sharded_state and not graph.layouts.get(x)
        }
        super().__init__(replace(graph, sources={x: slot for x, slot in graph.sources.items() if x not in self.whole}))
        self.derived: dict[Tensor, Node] = {}  # what is made from those variables alone, and cheaply
        self.latest: dict[Tensor, tuple[Tensor, int]] = {}  # the newest copy of each, and when it was last used
        self.heavy: list[int] = []  # the positions of the heavy nodes so far
        self.gathers: dict[int, list[Node]] = defaultdict(list)  # by the position that they go before

    def run(self) -> Graph:
        for node in self.graph.nodes:
            if self._is_derived(node):
                self.derived[node.output] = node
                continue
            inputs = tuple(map(self._at_hand, node.inputs))
            if node.op.is_heavy:
                self.heavy.append(len(self.nodes))
            self.nodes.append(Node(node.op, inputs, node.outputs, node.attrs))
        return self.graph.with_nodes([each for at, node in enumerate(self.nodes) for each in (*self.gathers[at], node)])

    def _is_derived(self, node: Node) -> bool:
        is_cheap = node.op.is_view or node.op in (CONCATENATE, PAD) or (node.op.is_elementwise and node.op is not STORE)
        large = [x for x in node.inputs if x.size > 1 and x.data is None]
        return is_cheap and bool(large) and all(x in self.whole or x in self.derived for x in large)

    def _at_hand(self, x: Tensor) -> Tensor:
        """A whole copy of `x`: the latest, if it was used recently, or else a new one."""
        if x not in self.whole and x not in self.derived:
            return x
        copy, last_use = self.latest.get(x, (x, None))
        if last_use is None or len(self.heavy) - last_use > MOST_IDLE_NODES:
            copy = self._gather(x) if x in self.whole else self._derive(self.derived[x])
        self.latest[x] = copy, len(self.heavy)
        return copy

    def _derive(self, node: Node) -> Tensor:
        inputs = list(map(self._at_hand, node.inputs))
        return self.add(node.op, inputs, self.graph.layouts.get(node.output), **node.attrs)

    def _gather(self, x: Tensor) -> Tensor:
        shard, slot = Tensor((1, x.size), x.dtype), self.whole[x]
        self.graph.sources[shard] = slot
        self.graph.layouts[shard] = Sharded(1, self.graph.sharded_state[slot.number].parts)
        gather = self.graph.new_node(ALL_GATHER, [shard], None, background=False, prefetch=True)
        # It starts one heavy node ahead of its use, so that it travels beside other work.
        self.gathers[self.heavy[-1] if self.heavy else 0].append(gather)
        return self.add(RESHAPE, gather.outputs, None, shape=x.shape)
