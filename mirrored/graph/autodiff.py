"""Reverse-mode differentiation of traced nodes."""

from collections.abc import Sequence

from mirrored.graph import dtypes, gradients
from mirrored.graph.elementwise import cast, full
from mirrored.graph.reductions import sum_to
from mirrored.graph.tensor import Node, Tensor


def differentiate(
    nodes: Sequence[Node], seeds: dict[Tensor, Tensor], sources: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """Carry the gradients in `seeds` back through `nodes`, tracing the backward pass.

    Returns a gradient for each of the `sources` that the seeded tensors depend on.
    """
    varying = _downstream(nodes, sources)
    totals = dict(seeds)
    for node in reversed(nodes):
        if not any(output in totals for output in node.outputs) or not _passes_gradient(node, varying):
            continue
        for operand, gradient in _contributions(node, totals):
            if gradient is not None and operand in varying:
                part = cast(sum_to(gradient, operand.shape), operand.dtype)
                totals[operand] = totals[operand] + part if operand in totals else part
    return {source: totals[source] for source in sources if source in totals}


def _passes_gradient(node: Node, varying: set[Tensor]) -> bool:
    return node.op not in gradients.CONSTANT and any(operand in varying for operand in node.inputs)


def _downstream(nodes: Sequence[Node], sources: Sequence[Tensor]) -> set[Tensor]:
    varying = {source for source in sources if dtypes.is_float(source.dtype)}
    for node in nodes:
        if _passes_gradient(node, varying):
            varying.update(output for output in node.outputs if dtypes.is_float(output.dtype))
    return varying


def _contributions(node: Node, totals: dict[Tensor, Tensor]) -> list[tuple[Tensor, Tensor | None]]:
    if node.op != "custom":
        return list(zip(node.inputs, gradients.pull_back(node, totals[node.output]), strict=True))
    given = [totals[y] if y in totals else full(y.shape, 0, y.dtype) for y in node.outputs]
    return list(zip(node.inputs[len(given) :], node.attrs["rule"](*given), strict=True))
