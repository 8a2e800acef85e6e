"""Choosing between a gradient's two forms: reduce the product, or gather its operands and multiply those.

A wide layer's kernel is far larger than a small batch of its inputs, and an embedding's table than the rows that were
looked up. But gathering repeats the product on every replica, so it needs devices that give the same bits.
For a table's gradient all do, since no library computes it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mirrored.compiler.compression import gradient_sums, unwidened
from mirrored.compiler.costs import Costs, instruction_seconds
from mirrored.compiler.graph import Graph, stored_state
from mirrored.compiler.layouts import Partial, Split
from mirrored.graph.convolution import CONV_FILTER_GRAD
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.matmul import MATMUL
from mirrored.graph.tensor import Node, Tensor

_PRODUCTS = (MATMUL, CONV_FILTER_GRAD, SCATTER_ADD)


class _Group(NamedTuple):
    """Gradients, and every product that they are made of. A weight may have many uses, and weights may share one."""

    gradients: list[Tensor]
    products: dict[Node | None, None]  # None stands for a part that is no product


def worth_gathering(graph: Graph, costs: Costs, may_shard: bool, is_compressed: bool) -> set[Tensor]:
    """The results of those matmuls and convolutions that are cheaper to run on all-gathered operands."""
    chosen, update_bytes, makers = set[Tensor](), _bytes_to_update(graph), graph.producers()
    for gradients, parts in _groups(graph, makers):
        products = [node for node in parts if node]
        is_table = all(node.op is SCATTER_ADD for node in products)
        if len(products) < len(parts) or not (costs.are_alike or is_table):
            continue
        size = sum(x.size for x in gradients)
        sent = 2 * size if is_compressed else sum(x.nbytes for x in gradients)
        scattered = min(sent, sum(unwidened(makers[x], makers).nbytes for x in gradients))
        update = costs.passing(size * update_bytes)
        read = size * products[0].inputs[0].nbytes / max(products[0].inputs[0].size, 1)  # in the products' dtype
        shared_update = update / costs.replicas + costs.gathering(read) if may_shard else math.inf
        whole = sum(instruction_seconds(node, costs.processor) for node in products)
        own = max(whole / costs.replicas, costs.passing(sum(node.output.nbytes for node in products)))
        reducing = own + min(costs.reducing(sent) + update, costs.scattering(scattered) + shared_update)
        operands = {x for node in products for x in node.inputs if isinstance(graph.layouts.get(x), Split)}
        if graph.sharded_state and sum(x.nbytes for x in operands) > 4 * size / costs.replicas:
            continue  # they are kept until the update, and would take more memory than the gradient's shard
        shared = whole / costs.replicas if [node.op for node in products] == [MATMUL] else whole
        gathering = sum(costs.gathering(x.nbytes) for x in operands) + min(whole + update, shared + shared_update)
        # Over fast links reducing may be quicker, but every replica would hold a gradient as large as the table.
        if (graph.sharded_state and is_table) or gathering < reducing:
            chosen.update(node.output for node in products)
    return chosen


def _bytes_to_update(graph: Graph) -> float:
    """The memory traffic of updating one element of a weight: its gradient, and the optimizer's state twice."""
    stores = [node for node in graph.nodes if stored_state(node) is not None]
    sizes = {stored_state(node): node.output.size for node in stores if stored_state(node) in graph.weights}
    return 4 + 2 * sum(node.output.nbytes for node in stores) / max(sum(sizes.values()), 1)


def _groups(graph: Graph, makers: dict[Tensor, Node]) -> list[_Group]:
    groups: dict[Node, _Group] = {}  # by product
    for node in gradient_sums(graph):
        group = _Group([node.output], dict.fromkeys(_products(node.inputs[0], graph, makers)))
        for other in {id(groups[p]): groups[p] for p in group.products if p in groups}.values():
            group.gradients.extend(other.gradients)
            group.products.update(other.products)
        groups.update({product: group for product in group.products if product})
    return list({id(group): group for group in groups.values()}.values())


def _products(partial: Tensor, graph: Graph, makers: dict[Tensor, Node]) -> Iterator[Node | None]:
    seen, left = {partial}, [partial]
    while left:
        node = makers.get(left.pop())
        parts = [x for x in node.inputs if isinstance(graph.layouts.get(x), Partial)] if node else []
        if not parts:
            yield node if node and node.op in _PRODUCTS else None
        left += [x for x in dict.fromkeys(parts) if x not in seen]
        seen.update(parts)
