"""Which elementwise values are recomputed wherever they are used, and which are computed once."""

from dataclasses import dataclass, field

from mirrored.compiler.graph import ELEMENTWISE, REDUCTIONS, Graph
from mirrored.graph.tensor import Node, Tensor

FUSIBLE = {*ELEMENTWISE, *REDUCTIONS}

_MOST_OPS = 64  # in one expression: compile time grows faster than length
_MOST_LEAVES = 12
_MOST_REPEATED_OPS = 24  # about what hides behind the reading of the operands


@dataclass
class Expression:
    """A node together with the nodes that are inlined into it."""

    node: Node
    leaves: dict[Tensor, None] = field(default_factory=dict)  # what it reads, as an ordered set
    ops: int = 1


def is_literal(tensor: Tensor) -> bool:
    return tensor.data is not None and tensor.size == 1


def inline(graph: Graph) -> tuple[dict[Tensor, Expression], dict[Tensor, Node]]:
    """The expressions that are computed once, by result, and the nodes that are inlined into them."""
    consumers = graph.consumers()
    roots: dict[Tensor, Expression] = {}
    inlined: dict[Tensor, Expression] = {}
    for node in graph.nodes:
        if node.op not in FUSIBLE:
            continue
        expression = Expression(node)
        for x in dict.fromkeys(node.inputs):
            if x in inlined:
                expression.leaves.update(inlined[x].leaves)
                expression.ops += inlined[x].ops
            elif not is_literal(x):
                expression.leaves[x] = None
        (inlined if _should_inline(expression, consumers[node.output]) else roots)[node.output] = expression
    return roots, {tensor: expression.node for tensor, expression in inlined.items()}


def _should_inline(expression: Expression, consumers: list[Node]) -> bool:
    node, y = expression.node, expression.node.output
    if node.op == "store" or node.op in REDUCTIONS or node.attrs.get("alone"):
        return False
    if any(consumer.op not in FUSIBLE for consumer in consumers):
        return False
    if expression.ops > _MOST_OPS or len(expression.leaves) > _MOST_LEAVES:
        return False
    if any(consumer.output.size > y.size for consumer in consumers):  # it would be repeated for every element
        return expression.ops <= 2 and all(leaf.size == 1 for leaf in expression.leaves)
    read = sum(leaf.nbytes for leaf in expression.leaves if leaf.size == y.size)
    return len(consumers) == 1 or (read <= y.nbytes and expression.ops <= _MOST_REPEATED_OPS)
