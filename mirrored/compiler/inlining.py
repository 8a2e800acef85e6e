"""Which elementwise values are recomputed wherever they are used, and which are computed once."""

from dataclasses import dataclass, field

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import STORE
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST
from mirrored.graph.tensor import Node, Tensor

_MOST_OPS = 64  # in one tree: compile time grows faster than length
_MOST_LEAVES = 12
_INSTRUCTIONS_A_BYTE = 20  # a GPU runs about so many while it writes a byte of a tensor and reads it back twice


@dataclass
class ExpressionTree:
    """A node together with the nodes that are inlined into it."""

    node: Node
    nodes: set[Node]  # all of them
    leaves: dict[Tensor, None] = field(default_factory=dict)  # what it reads, as an ordered set
    in_memory: bool = False  # whether a node that cannot fuse reads it

    @property
    def ops(self) -> int:
        return len(self.nodes)

    @property
    def is_cheaper_than_memory(self) -> bool:
        """Whether computing the result again takes less time than keeping it would."""
        instructions = sum(node.op.instructions for node in self.nodes)
        return instructions <= _INSTRUCTIONS_A_BYTE * dtypes.ITEMSIZE[self.node.output.dtype]


def is_literal(tensor: Tensor) -> bool:
    """Whether the tensor is a scalar constant, which a kernel takes as an argument."""
    return tensor.data is not None and tensor.size == 1


def inline(graph: Graph) -> tuple[dict[Tensor, ExpressionTree], dict[Tensor, Node]]:
    """The trees that are computed once, by result, and the nodes that are inlined into them."""
    consumers = graph.consumers()
    in_memory = {x for node in graph.nodes if not node.op.is_fusible for x in node.inputs}
    roots: dict[Tensor, ExpressionTree] = {}
    inlined: dict[Tensor, ExpressionTree] = {}
    for node in graph.nodes:
        if not node.op.is_fusible:
            continue
        tree = ExpressionTree(node, {node}, {}, node.output in in_memory)
        for x in node.inputs:
            if x in inlined:
                tree.leaves.update(inlined[x].leaves)
                tree.nodes |= inlined[x].nodes
            elif not is_literal(x):
                tree.leaves[x] = None
        (inlined if _should_inline(tree, consumers) else roots)[node.output] = tree
    return roots, {tensor: tree.node for tensor, tree in inlined.items()}


def _should_inline(tree: ExpressionTree, uses: dict[Tensor, list[Node]]) -> bool:
    node, y = tree.node, tree.node.output
    consumers = uses[y]
    if node.op is STORE or node.op.is_reduction or node.attrs.get("alone") or tree.in_memory:
        return False
    if tree.ops > _MOST_OPS or len(tree.leaves) > _MOST_LEAVES:
        return False
    if any(consumer.output.size > y.size for consumer in consumers):  # it would be repeated for every element
        cheap = tree.ops <= 4 and (len(consumers) <= 2 or not tree.leaves)
        return cheap and all(leaf.size == 1 for leaf in tree.leaves)
    if len(consumers) == 1 and (consumers[0].op is not CAST or len(uses[consumers[0].output]) <= 1):
        return True
    read = sum(leaf.nbytes for leaf in tree.leaves if leaf.size == y.size)
    if len(consumers) == 1:  # a cast with several uses
        return consumers[0].output.nbytes >= read or consumers[0].output.nbytes <= y.nbytes  # or keep the narrower
    return read <= y.nbytes and tree.is_cheaper_than_memory
