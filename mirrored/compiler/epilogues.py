"""Moving a bias and a ReLU into the matrix product before them, where they cost no pass over memory."""

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Partial
from mirrored.graph.elementwise import ADD, RELU
from mirrored.graph.matmul import MATMUL
from mirrored.graph.shapes import RESHAPE, reshaping
from mirrored.graph.tensor import Node, Tensor


def fuse_epilogues(graph: Graph) -> Graph:
    consumers = graph.consumers()
    products: dict[Tensor, Node] = {}  # tensors that are a product, perhaps reshaped, that only one node uses
    nodes = []
    for node in graph.nodes:
        product = _with_epilogue(node, products, graph) if node.op in (ADD, RELU) else None
        if product:
            nodes += [product, reshaping(product.output, node.output)]
        else:
            nodes.append(node)
            product = node if node.op is MATMUL else products.get(node.inputs[0]) if node.op is RESHAPE else None
        if product and len(consumers[node.output]) == 1:
            products[node.output] = product
    return graph.with_nodes(nodes) if len(nodes) > len(graph.nodes) else graph


def _with_epilogue(node: Node, products: dict[Tensor, Node], graph: Graph) -> Node | None:
    return next(filter(None, (_absorbing(products.get(x), x, node, graph) for x in node.inputs)), None)


def _absorbing(product: Node | None, x: Tensor, node: Node, graph: Graph) -> Node | None:
    """A matmul like `product` with `node` as its epilogue, or None if `node` cannot be one. `x` is its result."""
    if product is None or node.output.shape != x.shape or product.attrs.get("relu"):
        return None
    old, layout = product.output, graph.layouts.get(product.output)
    if old.ndim != 2 or old.dtype == "float64" or old.dtype != product.inputs[0].dtype or isinstance(layout, Partial):
        return None
    bias = [y for y in node.inputs if y is not x and y.shape[-1:] == (y.size,) == old.shape[1:] == x.shape[-1:]]
    if node.op is ADD and bias and len(product.inputs) == 2:
        inputs, attrs = (*product.inputs, *bias), product.attrs
    elif node.op is RELU:
        inputs, attrs = product.inputs, {**product.attrs, "relu": True}
    else:
        return None
    result = Tensor(old.shape, old.dtype)
    result.scope, graph.layouts[result] = old.scope, layout
    return Node(MATMUL, inputs, (result,), attrs)
