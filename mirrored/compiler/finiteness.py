"""Looking for overflow in as few bytes as will tell."""

from mirrored.compiler.graph import Graph
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST
from mirrored.graph.matmul import MATMUL
from mirrored.graph.reductions import ALL_FINITE, SUM
from mirrored.graph.tensor import Node, Tensor


def cheapen_checks(graph: Graph) -> Graph:
    makers = graph.producers()

    def origin(x: Tensor) -> Tensor:
        while (node := makers.get(x)) and _keeps_every_value(node):
            x = node.inputs[0]
        return x

    def witnesses(x: Tensor, vouched: set[Tensor]) -> list[Tensor]:
        """Tensors that, with those `vouched` for, are all finite exactly when `x` is."""
        node = makers.get(x)
        # No sum of products of float16s overflows float32, and none hides an infinity.
        if not node or node.op is not MATMUL or (node.inputs[0].dtype, x.dtype) != ("float16", "float32"):
            return [x]
        operands = [y for y in node.inputs if origin(y) not in vouched]
        return operands if sum(y.nbytes for y in operands) <= x.nbytes / 2 else [x]

    def cheaper(check: Node) -> Node:
        checked = [origin(x) for x in check.inputs]
        # A bias's gradient is a sum of the very tensor that the kernel's is a product of.
        vouched = {origin(node.inputs[0]) for x in checked if (node := makers.get(x)) and node.op is SUM}
        return Node(check.op, tuple(dict.fromkeys(y for x in checked for y in witnesses(x, vouched))), check.outputs)

    return graph.with_nodes([cheaper(node) if node.op is ALL_FINITE else node for node in graph.nodes])


def _keeps_every_value(node: Node) -> bool:
    widens = node.op is CAST and node.inputs[0].dtype in dtypes.HALVES and node.output.dtype == "float32"
    return widens or node.op.rearranges
