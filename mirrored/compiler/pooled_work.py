"""Moving a bias and a ReLU, and their gradients, to the side of a max pool where the image is several times smaller.

Neither changes which cell of a window is largest, so they can follow the pool. And the pool's gradient is zero except
at those cells, whose values are the pool's result, so the backward pass needs no large activation.
"""

from collections.abc import Callable, Mapping

from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.graph import dtypes
from mirrored.graph.convolution import CONV
from mirrored.graph.elementwise import ADD, CAST, RELU, WHERE
from mirrored.graph.pooling import MAX_POOL, MAX_UNPOOL
from mirrored.graph.primitive import PRIMITIVES, Primitive
from mirrored.graph.reductions import SUM
from mirrored.graph.shapes import reshaping
from mirrored.graph.tensor import Node, Tensor

_GREATER = PRIMITIVES["greater"]


def work_on_pooled_images(graph: Graph) -> Graph:
    """Rewrite the backward pass first, after which the pool is the only reader of its operand."""
    if graph.has(MAX_UNPOOL):
        graph = _Rewriter(graph).run({WHERE: _Rewriter.masked_first, SUM: _Rewriter.summed_first})
    return _Rewriter(graph).run({MAX_POOL: _Rewriter.pooled_first}) if graph.has(MAX_POOL) else graph


class _Rewriter(GraphRewriter):
    """Each rule adds the nodes that it needs, and returns the one that takes its node's place, or else None."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.makers, self.consumers = graph.producers(), graph.consumers()

    def run(self, rules: "Mapping[Primitive, Callable[[_Rewriter, Node], Node | None]]") -> Graph:
        for node in self.graph.nodes:
            new = (node.op in rules and rules[node.op](self, node)) or node
            self.nodes.append(new)
            self.makers.update(dict.fromkeys(new.outputs, new))
        return self.graph.with_nodes(self.nodes)

    def maker(self, x: Tensor, op: Primitive) -> Node | None:
        node = self.makers.get(x)
        return node if node and node.op is op else None

    def unshared_maker(self, x: Tensor, op: Primitive) -> Node | None:
        return self.maker(x, op) if len(self.consumers[x]) == 1 else None

    def masked_first(self, node: Node) -> Node | None:
        """`where(image > limit, unpool(g), 0)` as `unpool(where(pool(image) > limit, g, 0))`."""
        mask, gradient, other = node.inputs
        test, unpool = self.maker(mask, _GREATER), self.unshared_maker(gradient, MAX_UNPOOL)
        if not (test and unpool and _is_number(other) and other.item() == 0):
            return None
        (image, limit), (g, winners) = test.inputs, unpool.inputs
        pool = self.maker(winners, MAX_POOL)
        if not (pool and pool.inputs[0] is image and _is_number(limit)):
            return None
        masked = self.add(WHERE, [self.add(_GREATER, [pool.output, limit], None), g, other], None)
        masked.scope = node.output.scope
        return Node(MAX_UNPOOL, (masked, winners), node.outputs, unpool.attrs)

    def summed_first(self, node: Node) -> Node | None:
        """A sum of `unpool(g)` over whole images, as that of `g`."""
        (x,), widening = node.inputs, self.maker(node.inputs[0], CAST)
        unpool = self.maker(widening.inputs[0] if widening else x, MAX_UNPOOL)
        if not unpool or max(node.output.shape[1:-1]) > 1 or x.dtype != dtypes.widened(unpool.output.dtype):
            return None
        g = unpool.inputs[0]
        terms = self.add(CAST, [g], None, dtype=x.dtype) if widening else g
        axes = tuple(axis for axis in node.attrs["axes"] if g.shape[axis] != 1)
        return Node(SUM, (terms,), node.outputs, {"axes": axes}) if axes else reshaping(terms, node.output)

    def pooled_first(self, pool: Node) -> Node | None:
        """`pool(relu(conv + bias))` as `relu(pool(conv) + bias)`. After a matmul, both are free where they are."""
        relu = self.unshared_maker(pool.inputs[0], RELU)
        biased = relu and self.unshared_maker(relu.inputs[0], ADD)
        if not biased or not self.maker(biased.inputs[0], CONV):
            return None
        image, bias = biased.inputs
        if bias.shape[-1:] != (bias.size,) or image.shape != biased.output.shape:
            return None
        pooled = Tensor(pool.output.shape, image.dtype)
        pooled.scope = pool.output.scope
        self.nodes.append(Node(MAX_POOL, (image,), (pooled, pool.outputs[1]), pool.attrs))
        return Node(RELU, (self.add(ADD, [pooled, bias], None),), pool.outputs[:1])


def _is_number(x: Tensor) -> bool:
    return x.data is not None and not x.ndim
