"""Copying views into dense memory for the nodes that cannot read them as they lie."""

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import ALL_REDUCE, RETURN, STORE
from mirrored.graph.elementwise import CAST
from mirrored.graph.shapes import CONCATENATE, PAD, RESHAPE, TRANSPOSE, splits_of
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.updating import UPDATE_SLICE

# From this size a transposition of the last axis gets a kernel of its own, which goes through tiles.
_TILED_SIZE = 1 << 14
_COPYING = (PAD, CONCATENATE, RETURN, UPDATE_SLICE)


def make_contiguous(graph: Graph) -> Graph:
    """Insert a contiguous copy before each node that cannot read its operand's strides."""
    consumers, makers = graph.consumers(), graph.producers()
    strided: set[Tensor] = set()
    turned: set[Tensor] = set()
    exclusive: set[Tensor] = set()  # dense, computed in this step, and used by one node
    copies: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []

    def copy(x: Tensor) -> Tensor:
        nodes.append(graph.new_node(CAST, (x,), graph.layouts.get(x), dtype=x.dtype, alone=x in turned))
        if len(consumers[x]) == 1:
            exclusive.add(nodes[-1].output)
        return nodes[-1].output

    def takes_view(node: Node, view: Node) -> bool:
        if (axis := node.op.strided_axis) is not None:
            return _is_run_along(view, axis) and view.inputs[0] not in strided
        return node.op.is_fusible or _is_striding(node) or node.op in _COPYING or _only_splits_axes(node)

    def readable(x: Tensor, node: Node) -> Tensor:
        if node.op is ALL_REDUCE:  # which works in place
            return x if x in exclusive else copy(x)
        if x in strided and (x in turned or not takes_view(node, makers[x])):
            if x not in copies:
                copies[x] = copy(x)
            return copies[x]
        return x

    for node in graph.nodes:
        if node.op is CAST and node.inputs[0] in turned and not _widens_for_free(node, consumers[node.output]):
            node = Node(CAST, node.inputs, node.outputs, node.attrs | {"alone": True})
        elif node.op is ALL_REDUCE or not strided.isdisjoint(node.inputs):
            node = Node(node.op, tuple(readable(x, node) for x in node.inputs), node.outputs, node.attrs)
        nodes.append(node)
        y = node.output
        if node.op.is_view and (node.inputs[0] in strided or not (node.op is RESHAPE or _is_prefix(node))):
            strided.add(y)
        elif len(consumers[y]) == 1 and (not node.op.is_view or (node.op is RESHAPE and node.inputs[0] in exclusive)):
            exclusive.add(y)
        if node.op is TRANSPOSE and node.attrs["order"][-1] != y.ndim - 1 and y.size >= _TILED_SIZE:
            turned.add(y)
    return graph.with_nodes(nodes)


def _widens_for_free(cast: Node, readers: list[Node]) -> bool:
    """Whether this cast's readers can fuse with it, so that the copy before it may stay in the narrower dtype."""
    is_wider = cast.output.nbytes > cast.inputs[0].nbytes
    return is_wider and all(reader.op.is_fusible and reader.op is not STORE for reader in readers)


def _is_striding(node: Node) -> bool:
    """Whether this is a view that can be strided though its operand is dense."""
    return node.op.is_view and node.op is not RESHAPE


def _is_prefix(view: Node) -> bool:
    """Whether this view is the first rows of its operand, which are as dense and as aligned as the whole."""
    return _is_run_along(view, 0) and view.attrs["ranges"][0].start == 0


def _is_run_along(view: Node, axis: int) -> bool:
    """Whether this view is a slice of consecutive indices along that axis alone."""
    ranges = {at: picked for at, picked in enumerate(view.attrs.get("ranges", ())) if picked is not None}
    return list(ranges) == [axis] and len(ranges[axis]) > 0 and ranges[axis].step == 1


def _only_splits_axes(node: Node) -> bool:
    """Whether this is a reshape that merges no axes, which any strides allow."""
    return node.op is RESHAPE and splits_of(node.inputs[0].shape, node.output.shape) is not None
