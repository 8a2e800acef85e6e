"""Reverse-mode differentiation of traced nodes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mirrored.graph import dtypes
from mirrored.graph.custom import STOP_GRADIENT
from mirrored.graph.elementwise import CAST, cast
from mirrored.graph.matmul import MATMUL, stacked_matmul
from mirrored.graph.reductions import sum_to
from mirrored.graph.shapes import RESHAPE, TRANSPOSE
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import active_trace, emit, scoped

Gradients = Sequence[Tensor | None]


def differentiate(
    nodes: Sequence[Node], seeds: Iterable[tuple[Tensor, Tensor | None]], sources: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """Backpropagate the gradients in `seeds`, each paired with its tensor, through `nodes`, in the active trace.

    Returns a gradient for each of the `sources` that the seeded tensors depend on.
    """
    seeded = [(y, seed) for y, seed in seeds if seed is not None]
    nodes = active_trace().to_differentiate(nodes, [y for y, _ in seeded], sources)
    varying = downstream(nodes, sources)
    totals: dict[Tensor, Tensor] = {}

    def add(x: Tensor, gradient: Tensor) -> None:
        totals[x] = totals[x] + gradient if x in totals else gradient

    for y, seed in seeded:
        add(y, seed)
    for node in reversed(nodes):
        if totals.keys().isdisjoint(node.outputs) or not _passes_gradient(node, varying):
            continue
        given, wanted = [totals.get(y) for y in node.outputs], [x in varying for x in node.inputs]
        with scoped(node.output.scope and f"gradient of {node.output.scope}"):
            for operand, gradient in zip(node.inputs, _pull_back(node, given, wanted), strict=True):
                if gradient is not None and operand in varying:
                    add(operand, _fitted(gradient, operand, node))
    return {source: totals[source] for source in sources if source in totals}


def downstream(nodes: Sequence[Node], sources: Iterable[Tensor]) -> set[Tensor]:
    """The float tensors from which a gradient can flow back to one of the sources."""
    varying = {source for source in sources if dtypes.is_float(source.dtype)}
    for node in nodes:
        if _passes_gradient(node, varying):
            varying.update(output for output in node.outputs if dtypes.is_float(output.dtype))
    return varying


def upstream(nodes: Sequence[Node], targets: Iterable[Tensor]) -> set[Tensor]:
    """The float tensors to which a gradient can flow back from one of the targets."""
    reached = set(targets)
    for node in reversed(nodes):
        if node.op.differentiable and not reached.isdisjoint(node.outputs):
            reached.update(x for x in node.inputs if dtypes.is_float(x.dtype))
    return reached


def _passes_gradient(node: Node, varying: set[Tensor]) -> bool:
    return node.op.differentiable and not varying.isdisjoint(node.inputs)


def _pull_back(node: Node, given: Gradients, wanted: Sequence[bool]) -> Gradients:
    """The gradients of a node's operands, given those of its results."""
    op = node.op
    if op.vjp:
        return op.vjp(node, given, wanted)
    if op.gradient and all(g is None for g in given[1:]):
        return op.gradient(given[0], node.output, *node.inputs, **node.attrs)
    if op.decomposition:
        return gradients_of(partial(op.decomposition, **node.attrs), node.inputs, given, wanted)
    raise NotImplementedError(f"The primitive {op.name!r} has no gradient.")


def gradients_of(
    function: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor], given: Gradients, wanted: Sequence[bool]
) -> Gradients:
    """Trace `function(*operands)`, and carry the gradients of its results back to the operands that are wanted."""
    trace = active_trace()
    # New tensors, so that an operand that is passed twice has a gradient for each place.
    operands = [trace.record(RESHAPE, [x], shape=x.shape).output for x in operands]
    start = len(trace.nodes)
    results = function(*operands)
    sources = [x for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
    found = differentiate(trace.nodes[start:], zip(results, given, strict=True), sources)
    return [found.get(x) for x in operands]


def _fitted(gradient: Tensor, operand: Tensor, node: Node) -> Tensor:
    """The gradient, summed over any broadcast and cast to the operand's dtype."""
    if node.op is CAST and _may_be_weight(operand):  # for an activation, that would cost twice the memory
        return unrounded(gradient, operand.dtype)
    return cast(sum_to(gradient, operand.shape), operand.dtype)


def _may_be_weight(x: Tensor) -> bool:
    while x.node and x.node.op is RESHAPE and x.node.inputs[0].shape == x.shape:
        x = x.node.inputs[0]
    return x.node is None or x.node.op is STOP_GRADIENT


def unrounded(g: Tensor, dtype: str) -> Tensor:
    """`g` as `dtype`. A sum or product that was rounded to half precision on its way here is taken whole."""
    node = g.node
    if node is None or g.dtype not in dtypes.HALF_PRECISION or dtype != "float32":
        return cast(g, dtype)
    source = node.inputs[0]
    if node.op is CAST and source.dtype == dtype:
        return source
    if node.op is MATMUL:
        return stacked_matmul(source, node.inputs[1], node.attrs["flip"], dtype)
    if node.op.is_view and (node.op is not TRANSPOSE or (source.node and source.node.op in (MATMUL, RESHAPE))):
        return emit(node.op, [unrounded(source, dtype)], **node.attrs)
    return cast(g, dtype)
