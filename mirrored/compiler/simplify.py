"""Rewrites that make a traced graph smaller or plainer without changing what it computes."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import STORE
from mirrored.graph import dtypes
from mirrored.graph.elementwise import ADD, BROADCAST, CAST, MULTIPLY, WHERE
from mirrored.graph.matmul import MATMUL
from mirrored.graph.primitive import Kind
from mirrored.graph.shapes import RESHAPE, TRANSPOSE, is_barrier, transposing
from mirrored.graph.subgraph import has_effects
from mirrored.graph.tensor import Node, Tensor


def simplify(graph: Graph) -> Graph:
    """Drop the nodes that do nothing, and eliminate common subexpressions."""
    same: dict[Tensor, Tensor] = {}
    constants: dict[Hashable, Tensor] = {}
    kept: dict[Hashable, Node] = {}
    makers: dict[Tensor, Node] = {}
    live = graph.with_nodes(graph.nodes).nodes if graph.has(TRANSPOSE) else []  # only their rule needs `uses`
    uses = Counter(x for node in live for x in node.inputs)

    def canonical(tensor: Tensor) -> Tensor:
        if tensor.data is not None and tensor not in same:
            same[tensor] = constants.setdefault((tensor.shape, tensor.dtype, tensor.data.tobytes()), tensor)
        return same.get(tensor, tensor)

    for traced in graph.nodes:
        node = Node(traced.op, tuple(map(canonical, traced.inputs)), traced.outputs, traced.attrs)
        if node.op is TRANSPOSE and node.inputs[0] in makers:
            node = _composed(makers[node.inputs[0]], node, uses)
        if node.op is RESHAPE and node.inputs[0] in makers:
            node = _bypassing(makers[node.inputs[0]], node)
        if node.op is MATMUL:
            node = _flipping(node, makers)
        makers[node.output] = node
        results = _unchanged_operands(node) or kept.setdefault(_identity(node), node).outputs
        if results is not node.outputs:
            same.update(zip(node.outputs, results, strict=True))
    return graph.with_nodes(list(kept.values()))


def _composed(maker: Node, transpose: Node, uses: Mapping[Tensor, int]) -> Node:
    """Merge a transpose into its `maker`: with another transpose, or into a matmul by swapping its operands."""
    if maker.op is MATMUL and _swaps_matrix_axes(transpose) and uses[maker.output] == 1:
        flips = tuple(not flip for flip in maker.attrs["flip"][::-1])
        return Node(MATMUL, maker.inputs[::-1], transpose.outputs, maker.attrs | {"flip": flips})
    if maker.op is not TRANSPOSE:
        return transpose
    order = [maker.attrs["order"][axis] for axis in transpose.attrs["order"]]
    return transposing(maker.inputs[0], order, transpose.output)


def _flipping(product: Node, makers: Mapping[Tensor, Node]) -> Node:
    """Fold transposes of a matmul's operands into its `flip`, as when an embedding table also gives the logits."""
    inputs, flips = list(product.inputs), list(product.attrs["flip"])
    for side, x in enumerate(inputs):
        if (maker := makers.get(x)) and _swaps_matrix_axes(maker):
            inputs[side], flips[side] = maker.inputs[0], not flips[side]
    return Node(MATMUL, tuple(inputs), product.outputs, product.attrs | {"flip": tuple(flips)})


def _swaps_matrix_axes(node: Node) -> bool:
    ndim = node.output.ndim
    return node.op is TRANSPOSE and node.attrs["order"] == (*range(ndim - 2), ndim - 1, ndim - 2)


def _bypassing(maker: Node, reshape: Node) -> Node:
    """Merge a reshape into its `maker`, if that is a reshape or the broadcast of a scalar."""
    if is_barrier(maker) or is_barrier(reshape) or not maker.inputs:
        return reshape
    source = maker.inputs[0]
    if maker.op is RESHAPE or (maker.op is BROADCAST and source.size == 1 and source.ndim <= reshape.output.ndim):
        return Node(maker.op, (source,), reshape.outputs, reshape.attrs)
    return reshape


def _identity(node: Node) -> Hashable:
    """A key that is equal for nodes that compute the same value."""
    if node.op.has_effects or (node.op.is_control_flow and has_effects(node)):
        return node
    return node.op, tuple(map(id, node.inputs)), node.output.dtype, tuple(node.attrs.items())


def _unchanged_operands(node: Node) -> tuple[Tensor, ...]:
    """The operands that the node merely passes on, if that is all it does."""
    if node.op.kind is Kind.ALIAS:
        return node.inputs[: len(node.outputs)]
    if node.op is RESHAPE and node.inputs[0].shape == node.output.shape and not is_barrier(node):
        return node.inputs
    if node.op is WHERE:
        condition, a, b = node.inputs
        if a is b or (condition.data is not None and condition.size == 1):
            chosen = a if a is b or condition.data else b
            return (chosen,) if chosen.shape == node.output.shape else ()
    if node.op in (ADD, MULTIPLY):
        neutral = node.op is MULTIPLY
        for x, other in (node.inputs, node.inputs[::-1]):
            if other.size == 1 and other.data is not None and other.data == neutral and x.shape == node.output.shape:
                return (x,)
    return ()


def keep_half_copies(graph: Graph) -> Graph:
    """Read a half-precision copy of a variable where the step would cast it, and refresh it with the variable.

    The copy is written by the kernel that updates the variable, so it costs no pass of its own.
    """
    sources, nodes = dict(graph.sources), []
    copies: dict[int, list[str]] = {}
    for node in graph.nodes:
        slot = graph.sources.get(node.inputs[0]) if node.op is CAST else None
        if slot and slot.kind == "state" and node.output.dtype in dtypes.HALF_PRECISION:
            sources[node.output] = slot._replace(dtype=node.output.dtype)
            copies.setdefault(slot.number, []).append(node.output.dtype)
        else:
            nodes.append(node)
    for node in graph.nodes:
        if node.op is STORE and (target := node.attrs["slot"]).kind == "state":
            for dtype in copies.get(target.number, []):
                nodes.append(graph.new_node(STORE, node.inputs, None, slot=target._replace(dtype=dtype)))
    return replace(graph, nodes=nodes, sources=sources)
