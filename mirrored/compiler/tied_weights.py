"""Sending each term of a tied weight's gradient as it appears, when sharded state alone does not fit.

Otherwise a replica adds up its own terms first, and sends only their sum. But it then holds the first term whole
until the last is there: for a table that also gives the logits, throughout the backward pass.
"""

from mirrored.compiler.compression import gradient_sums
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Partial
from mirrored.compiler.walks import closure
from mirrored.compiler.weight_gathers import MOST_IDLE_NODES
from mirrored.graph.elementwise import ADD
from mirrored.graph.tensor import Tensor


def distant_sums(graph: Graph) -> set[Tensor]:
    """The partial sums of gradients whose terms are so far apart that the weight is gathered anew for each."""
    if not graph.sharded_state or graph.accumulators:  # then whole gradients are held anyway
        return set()
    makers, heavy, made_at = graph.producers(), 0, dict[Tensor, int]()
    for node in graph.nodes:
        heavy += node.op.is_heavy
        made_at.update(dict.fromkeys(node.outputs, heavy))

    def terms(x: Tensor) -> list[Tensor]:
        return [y for y in makers[x].inputs if y in makers and graph.layouts.get(y) == Partial()]

    partials = closure((x for total in gradient_sums(graph) for x in terms(total.output)), terms)
    return {
        x for x in partials if makers[x].op is ADD and any(made_at[x] - made_at[y] > MOST_IDLE_NODES for y in terms(x))
    }
