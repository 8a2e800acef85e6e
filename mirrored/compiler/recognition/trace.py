"""The trace of a compiled step, which rewrites a forward pass before it is differentiated.

The nodes that were traced stay as they are, since a tape may yet be asked for the gradient of any of them. A rule adds
an equal way to a result, the chain rule follows that, and the finished step computes the result by it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mirrored.compiler.graph import Graph
from mirrored.compiler.recognition.attention import fuse_attention
from mirrored.compiler.recognition.normalization import fuse_normalization
from mirrored.compiler.recognition.patterns import Forward, Replacements
from mirrored.compiler.recognition.products import merge_products
from mirrored.compiler.recognition.views import without_needless_transposes
from mirrored.graph.shapes import reshaping
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import Trace, tracing


@dataclass
class RecognizingTrace(Trace):
    """A trace that replaces known patterns by fused primitives before it differentiates them."""

    recognizes = True
    _replacements: Replacements = field(default_factory=dict)

    def to_differentiate(
        self, nodes: Sequence[Node], targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Sequence[Node]:
        if not all(node.output.origin is self.token for node in nodes):
            return nodes
        return self._rewritten(Forward(_leading_to(targets, nodes), targets, sources), targets)

    def finished(self, graph: Graph) -> Graph:
        """The graph of this trace, with the rules also applied to what was never differentiated."""
        graph = graph.with_nodes(_substituted(graph.nodes, self._replacements))
        used = {x for node in graph.nodes for x in node.inputs}
        stores = [node.output for node in graph.nodes if used.isdisjoint(node.outputs)]
        nodes = self._rewritten(Forward(graph.nodes, (), ()), stores)
        return replace(graph, nodes=list(without_needless_transposes(nodes) if self._replacements else nodes))

    def _rewritten(self, forward: Forward, results: Sequence[Tensor]) -> Sequence[Node]:
        for rule in (fuse_attention, fuse_normalization, merge_products):
            start = len(self.nodes)
            with tracing(self):
                found = rule(forward)
            if found:
                self._replacements = found | self._replacements
                nodes = _substituted([*forward.nodes, *self.nodes[start:]], found)
                forward = forward.with_nodes(_leading_to(results, nodes))
        return forward.nodes


def _leading_to(results: Sequence[Tensor], nodes: Sequence[Node]) -> list[Node]:
    needed, found = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]


def _substituted(nodes: Sequence[Node], replacements: Replacements) -> list[Node]:
    """The nodes, with each replaced tensor redefined as its replacement, and sorted again topologically."""
    if not replacements:
        return list(nodes)
    nodes = [reshaping(replacements[y], y) if (y := node.output) in replacements else node for node in nodes]
    waiting = {y: node for node in nodes for y in node.outputs}
    ordered, stack = [], nodes[::-1]
    while stack:
        node = stack[-1]
        if missing := [waiting[x] for x in node.inputs if x in waiting]:
            stack += reversed(missing)
        elif stack.pop().output in waiting:
            ordered.append(node)
            for y in node.outputs:
                del waiting[y]
    return ordered
