"""Sparing a bias and a ReLU before a max pool their own passes over the large image.

The pool's gradient is zero except at each window's largest cell, whose value is the pool's result. So their gradients
can be computed on the pooled image. Nothing else then needs the activation, and the pool can compute it as it reads.
"""

from collections.abc import Callable, Mapping

from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.graph import dtypes
from mirrored.graph.convolution import CONV
from mirrored.graph.elementwise import ADD, CAST, RELU, WHERE
from mirrored.graph.pooling import MAX_POOL, MAX_UNPOOL, RECTIFIED_MAX_POOL
from mirrored.graph.primitive import PRIMITIVES, Primitive
from mirrored.graph.reductions import SUM
from mirrored.graph.shapes import RESHAPE, reshaping
from mirrored.graph.tensor import Node, Tensor

_GREATER = PRIMITIVES["greater"]


def work_on_pooled_images(graph: Graph) -> Graph:
    """Rewrite the backward pass first, after which the pool is the only reader of its operand."""
    if graph.has(MAX_UNPOOL):
        graph = _Rewriter(graph).run({WHERE: _Rewriter.masked_first, SUM: _Rewriter.summed_first})
    return _Rewriter(graph).run({MAX_POOL: _Rewriter.rectified}) if graph.has(MAX_POOL) else graph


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

    def rectified(self, pool: Node) -> Node | None:
        """`pool(relu(conv + bias))` as one node after the convolution. A matmul has an epilogue for that."""
        relu = self.unshared_maker(pool.inputs[0], RELU)
        biased = relu and self.unshared_maker(relu.inputs[0], ADD)
        if not biased or not self.maker(biased.inputs[0], CONV):
            return None
        image, bias = biased.inputs
        if not bias.shape[-1:] == (bias.size,) == image.shape[-1:] or image.shape != biased.output.shape:
            return None
        flat = bias if bias.ndim == 1 else self.add(RESHAPE, [bias], None, shape=(bias.size,))
        return Node(RECTIFIED_MAX_POOL, (image, flat), pool.outputs, pool.attrs | {"dtype": image.dtype})


def _is_number(x: Tensor) -> bool:
    return x.data is not None and not x.ndim
