"""Looking for overflow in as few bytes as will tell."""

from mirrored.compiler.graph import Graph
from mirrored.graph import dtypes
from mirrored.graph.tensor import Node, Tensor


def cheapen_checks(graph: Graph) -> Graph:
    makers = graph.producers()

    def witnesses(x: Tensor) -> tuple[Tensor, ...]:
        """Tensors that are all finite exactly when `x` is."""
        while (node := makers.get(x)) and _keeps_every_value(node):
            x = node.inputs[0]
        # No sum of products of float16s overflows float32, and none hides an infinity.
        exact = node and node.op == "matmul" and (node.inputs[0].dtype, x.dtype) == ("float16", "float32")
        return node.inputs if node and exact and sum(y.nbytes for y in node.inputs) < x.nbytes / 2 else (x,)

    def cheaper(check: Node) -> Node:
        return Node(check.op, tuple(dict.fromkeys(y for x in check.inputs for y in witnesses(x))), check.outputs)

    return graph.with_nodes([cheaper(node) if node.op == "all_finite" else node for node in graph.nodes])


def _keeps_every_value(node: Node) -> bool:
    widens = node.op == "cast" and node.inputs[0].dtype in dtypes.HALVES and node.output.dtype == "float32"
    return widens or node.op in ("reshape", "transpose")
