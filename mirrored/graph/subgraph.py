"""Subgraphs: the bodies of loops and branches, and copying them into a trace."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial

from mirrored.graph.custom import CUSTOM_GRADIENT, Rule
from mirrored.graph.tensor import Array, Node, Tensor, constant
from mirrored.graph.trace import ScratchTrace, active_trace, scoped, tracing


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """A function with no effects, whose nodes read only its inputs, constants and each other's results.

    A control-flow node's bodies have an input for each of its operands, and a result for each of its results.
    """

    inputs: Sequence[Tensor]
    nodes: Sequence[Node]
    results: Sequence[Tensor]

    def __repr__(self) -> str:
        return f"<{len(self.nodes)} nodes>"

    def inline(self, *operands: Tensor) -> list[Tensor]:
        """Record the nodes in the active trace, applied to these operands, and return the results."""
        copies = copy_nodes(self.nodes, dict(zip(self.inputs, operands, strict=True)))
        return [copies.get(y, y) for y in self.results]

    def evaluate(self, *arrays: Array) -> tuple[Array, ...]:
        """Its results in NumPy, one node at a time. This defines what a body means; compiled steps do not use it."""
        values = dict(zip(self.inputs, arrays, strict=True))

        def value(x: Tensor) -> Array:
            return values[x] if x.data is None else x.data

        for node in self.nodes:
            if node.op.evaluate is None and node.op.decomposition:
                with tracing(None):
                    operands = (constant(value(x), x.dtype) for x in node.inputs)
                    results = [y.numpy() for y in node.op.decomposition(*operands, **node.attrs)]
            else:
                results = node.op.run(list(map(value, node.inputs)), [y.dtype for y in node.outputs], node.attrs)
            values.update(zip(node.outputs, results, strict=True))
        return tuple(map(value, self.results))


def copy_nodes(nodes: Iterable[Node], copies: MutableMapping[Tensor, Tensor]) -> MutableMapping[Tensor, Tensor]:
    """Record the nodes again, with operands replaced as `copies` says. Their new results are added to `copies`."""
    trace = active_trace()
    for node in nodes:
        attrs = node.attrs
        if node.op is CUSTOM_GRADIENT:
            attrs = attrs | {"rule": partial(_apply_to_copies, attrs["rule"], copies)}
        with scoped(node.output.scope):
            copy = trace.record(node.op, [copies.get(x, x) for x in node.inputs], **attrs)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copies


def _apply_to_copies(rule: Rule, copies: Mapping[Tensor, Tensor], *gradients: Tensor) -> list[Tensor | None]:
    """A custom gradient is a closure over the original tensors, so what it records has to be copied too."""
    scratch = ScratchTrace(outer=active_trace())
    with tracing(scratch):
        results = rule(*gradients)
    known = copy_nodes(scratch.nodes, ChainMap({}, copies))  # type: ignore[arg-type]  # only the first is written
    active_trace().checks += [(known[worst], message) for worst, message in scratch.checks]
    return [None if g is None else known.get(g, g) for g in results]


def free_tensors(nodes: Sequence[Node], results: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> list[Tensor]:
    """The traced tensors that the nodes and results use, but that neither the nodes nor the inputs define."""
    defined = {*inputs, *(y for node in nodes for y in node.outputs)}
    used = dict.fromkeys([*(x for node in nodes for x in node.inputs), *results])
    return [x for x in used if x.data is None and x not in defined]


def consumers_of(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """The nodes that read each tensor, in order. An unused tensor has an empty list."""
    found: dict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            if not (readers := found[x]) or readers[-1] is not node:
                readers.append(node)
    return found


def has_effects(node: Node) -> bool:
    """Whether it, or a node in one of its bodies, does more than compute its results."""
    return any(each.op.has_effects for each in all_nodes([node]))


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those of its bodies, at any depth."""
    for node in nodes:
        yield node
        for body in node.attrs.get("bodies", ()):
            yield from all_nodes(body.nodes)
