"""Recomputation: keeping only a subgraph's inputs for the backward pass, which then runs its nodes again.

Only nodes are repeated, not Python. So the second pass reads the same random keys, and assigns no variable.
"""

from collections.abc import Sequence

from mirrored.graph.autodiff import Gradients, gradients_of
from mirrored.graph.custom import gradient_override
from mirrored.graph.shapes import RESHAPE, barrier_attrs
from mirrored.graph.subgraph import Subgraph, free_tensors
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import active_trace


def recomputed(nodes: Sequence[Node], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The `results` of these nodes of the active trace, with a gradient that computes the nodes again."""
    inputs = free_tensors(nodes, results)
    subgraph = Subgraph(inputs, nodes, results)
    return active_trace().record(RECOMPUTED, [*results, *inputs], count=len(results), subgraph=subgraph).outputs


def _behind_barrier(x: Tensor) -> Tensor:
    return active_trace().record(RESHAPE, [x], **barrier_attrs(x)).output


def _gradient(node: Node, given: Gradients, wanted: Sequence[bool]) -> Gradients:
    count, variables = node.attrs["count"], active_trace().variable_values()
    # What follows from weights alone, such as their 16-bit copies, is better shared with the first pass.
    operands = [x if x in variables else _behind_barrier(x) for x in node.inputs[count:]]
    return [*[None] * count, *gradients_of(node.attrs["subgraph"].inline, operands, given, wanted[count:])]


# Its operands are `count` results of `subgraph`, already computed, and then the inputs of that.
RECOMPUTED = gradient_override("recomputed", _gradient)
