"""Checking for overflow on the smallest tensors that would show it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mirrored.compiler.graph import Graph
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST, MULTIPLY
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.matmul import MATMUL
from mirrored.graph.primitive import PRIMITIVES, Primitive
from mirrored.graph.reductions import ALL_FINITE, MAX_ABS, SUM
from mirrored.graph.shapes import SLICE
from mirrored.graph.tensor import Node, Tensor, constant

_BYTES_A_KERNEL = 4 << 20  # what could be read in the time that one more kernel takes to start


def cheapen_checks(graph: Graph, is_memory_short: bool) -> Graph:
    """Rewrite the "all_finite" and "max_abs" nodes to read less.

    If memory is short, no check reads a matmul's operands, which would then stay live until the end of the step.
    """
    if not graph.has(ALL_FINITE, MAX_ABS):
        return graph
    checks = _Checks(graph, is_memory_short)
    rewrites = {ALL_FINITE: checks.all_finite, MAX_ABS: checks.max_abs}
    nodes = [n for node in graph.nodes for n in (rewrites[node.op](node) if node.op in rewrites else [node])]
    return graph.with_nodes(nodes)


class _Measure(NamedTuple):
    """The nodes that take the place of a "max_abs"."""

    nodes: list[Node]
    covers: list[Tensor]  # its result is finite exactly when all of these are. Empty if no such rule holds.


class _Checks:
    def __init__(self, graph: Graph, is_memory_short: bool) -> None:
        self.graph = graph
        self.makers = {y: node for y, node in graph.producers().items() if not (is_memory_short and node.op is MATMUL)}
        self.measures = {node: self.measure(node) for node in graph.nodes if node.op is MAX_ABS}

    def origin(self, x: Tensor) -> Tensor:
        """The tensor that `x` is only a rearrangement or a widening of."""
        while (node := self.makers.get(x)) and _keeps_every_value(node):
            x = node.inputs[0]
        return x

    def all_finite(self, check: Node) -> list[Node]:
        checked = dict.fromkeys(self.rejoined(list(dict.fromkeys(map(self.origin, check.inputs)))))
        claimed = self.measures_within(check, checked)
        covered, measures = {x for each in claimed for x in each.covers}, [n for each in claimed for n in each.nodes]
        checked = dict.fromkeys([*(x for x in checked if x not in covered), *(m.nodes[-1].output for m in claimed)])
        if measures and len(checked) == 1:
            return [*measures, Node(PRIMITIVES["isfinite"], tuple(checked), check.outputs)]
        # A bias's gradient is a sum of the very tensor that the kernel's is a product of.
        vouched = {self.origin(node.inputs[0]) for x in checked if (node := self.makers.get(x)) and node.op is SUM}
        inputs = tuple(dict.fromkeys(y for x in checked for y in self.witnesses(x, vouched)))
        return [*measures, Node(check.op, inputs, check.outputs)]

    def measures_within(self, check: Node, checked: Mapping[Tensor, None]) -> list[_Measure]:
        """Claim the later "max_abs" nodes over some of these tensors. Checking their result checks those too."""
        layouts = self.graph.layouts
        found = [
            node
            for node, measure in self.measures.items()
            if measure.covers
            and all(x in checked for x in measure.covers)
            and not any(map(layouts.get, (*node.outputs, *check.outputs)))
        ]
        return [self.measures.pop(node) for node in found]

    def witnesses(self, x: Tensor, vouched: set[Tensor]) -> list[Tensor]:
        """Tensors that, with those `vouched` for, are all finite exactly when `x` is."""
        node = self.makers.get(x)
        # No sum of products of float16s overflows float32, and none hides an infinity.
        if not node or node.op is not MATMUL or (node.inputs[0].dtype, x.dtype) != ("float16", "float32"):
            return [x]
        operands = [y for y in node.inputs if self.origin(y) not in vouched]
        return operands if _nbytes(operands) <= x.nbytes / 2 else [x]

    def max_abs(self, check: Node) -> list[Node]:
        return self.measures.pop(check).nodes if check in self.measures else []

    def measure(self, check: Node) -> _Measure:
        """Rewrite a "max_abs" to bound large matmuls from their operands, without reading their results.

        An element of a matmul is at most its number of terms times the largest element of each operand.
        """
        measured = self.rejoined(list(dict.fromkeys(map(self.origin, check.inputs))))
        products = {x: found for x in measured if (found := self.factors(x))}
        saved = sum(x.nbytes - _nbytes(factors) for x, (factors, _) in products.items())
        if saved < 4 * _BYTES_A_KERNEL:
            return _Measure([Node(MAX_ABS, tuple(measured), check.outputs)], measured)
        nodes: list[Node] = []

        def add(op: Primitive, inputs: Iterable[Tensor]) -> Tensor:
            nodes.append(self.graph.new_node(op, dict.fromkeys(inputs), self.graph.layouts.get(check.output)))
            return nodes[-1].output

        left, right = (add(MAX_ABS, side) for side in zip(*(factors for factors, _ in products.values()), strict=True))
        terms = constant(max(terms for _, terms in products.values()), "float32")
        bound = add(MULTIPLY, [add(MULTIPLY, [left, right]), terms])
        rest = add(MAX_ABS, [x for x in measured if x not in products] or [constant(0.0)])
        nodes.append(Node(PRIMITIVES["maximum"], (bound, rest), check.outputs))
        # Only a bound from float16s cannot overflow by itself.
        is_exact = all(y.dtype == "float16" or y.data is not None for factors, _ in products.values() for y in factors)
        return _Measure(nodes, measured if is_exact else [])

    def rejoined(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors, with slices that make up a whole replaced by it, as for the gradients of a joint projection."""
        wholes = {x: node.inputs[0] for x in tensors if (node := self.makers.get(x)) and node.op is SLICE}
        covered: Counter[Tensor] = Counter()
        for x, whole in wholes.items():
            covered[whole] += x.size
        joined = {x: self.origin(whole) for x, whole in wholes.items() if covered[whole] == whole.size}
        return list(dict.fromkeys(joined.get(x, x) for x in tensors))

    def factors(self, x: Tensor) -> tuple[Sequence[Tensor], int] | None:
        """If `x` is a product of far smaller tensors: those, and how many terms each of its elements has at most."""
        node = self.makers.get(x)
        if not node or node.op not in (MATMUL, SCATTER_ADD) or x.dtype != "float32":
            return None
        first = node.inputs[0]
        if node.op is MATMUL:
            factors, terms = list(map(self.origin, node.inputs)), first.shape[-2 if node.attrs["flip"][0] else -1]
        else:
            factors, terms = [constant(1.0), self.origin(first)], first.shape[1]
        return (factors, terms) if _nbytes(factors) <= x.nbytes / 2 else None


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _keeps_every_value(node: Node) -> bool:
    widens = node.op is CAST and node.inputs[0].dtype in dtypes.HALF_PRECISION and node.output.dtype == "float32"
    return widens or node.op.rearranges
