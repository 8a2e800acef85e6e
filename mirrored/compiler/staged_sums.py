"""Summing over each sample's pixels first, and then over the batch.

The gradient of group normalization, or of a squeeze-and-excitation gate, has factors for each sample and channel. A
thread that stays within one sample reads them once. One that sums over the whole batch reads them for every element.
"""

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Layout, Split
from mirrored.graph.reductions import SUM
from mirrored.graph.tensor import Node, Tensor

_LEAST_ELEMENTS = 1 << 24  # below which the second kernel costs more than the first saves
_LEAST_PIXELS = 32
_LEAST_FACTORS = 2


def stage_sums(graph: Graph) -> Graph:
    """Split each large sum over batch and pixels in two, if its terms have factors for each sample."""
    factors: dict[Tensor, frozenset[Tensor]] = {}  # the small operands of the elementwise work behind a large tensor
    nodes = []
    for node in graph.nodes:
        y = node.output
        if node.op.is_elementwise and y.size >= _LEAST_ELEMENTS:
            operands = [x for x in node.inputs if x.ndim == y.ndim]  # the others number their axes differently
            own = (x for x in operands if 1 < x.shape[0] < x.size <= y.size // _LEAST_PIXELS)
            factors[y] = frozenset(own).union(*(factors.get(x, ()) for x in operands))
        elif node.op is SUM and (x := node.inputs[0]) in factors and _gains(node, factors[x], graph.layouts.get(x)):
            nodes.append(graph.new_node(SUM, [x], graph.layouts.get(x), axes=node.attrs["axes"][1:]))
            nodes[-1].output.scope = y.scope
            node = Node(SUM, nodes[-1].outputs, node.outputs, {"axes": (0,)})
        nodes.append(node)
    return graph.with_nodes(nodes) if len(nodes) > len(graph.nodes) else graph


def _gains(total: Node, factors: frozenset[Tensor], layout: Layout) -> bool:
    first, *pixels = total.attrs["axes"]
    if first != 0 or not pixels or pixels[-1] == total.output.ndim - 1 or layout not in (None, Split(0)):
        return False
    return sum(all(x.shape[axis] == 1 for axis in pixels) for x in factors) >= _LEAST_FACTORS
