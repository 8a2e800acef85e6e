"""Padding large 16-bit matrix products with zeros, so that every row starts on a multiple of 16 bytes.

Otherwise cuBLASLt cannot use its fast kernels, and a product with 50,257 columns takes several times as long.
"""

from collections.abc import Hashable, Sequence

from mirrored.compiler import axes
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Sharded, Split
from mirrored.devices.interconnect import Processor
from mirrored.graph import dtypes
from mirrored.graph.matmul import MATMUL
from mirrored.graph.shapes import PAD, RESHAPE, SLICE, is_barrier, reshaping
from mirrored.graph.tensor import Node, Tensor

_MULTIPLE = 8
_SLOWDOWN = 5  # of an unaligned product. On an H200 it was 5 to 7 for a language model's logits.
_THIN_SLOWDOWN = 2.5  # of one that is bound by memory, such as that of a classifier with ten classes
_COPY_LAUNCH_SECONDS = 4e-6
_Places = tuple[tuple[range, int] | None, ...]  # as in the attributes of `pad`


def pad_products(graph: Graph, processor: Processor, replicas: int) -> Graph:
    """Pad each misaligned matmul for which the copies cost less than the padding saves."""
    odd = {node: _odd_labels(node, graph) for node in graph.nodes if node.op is MATMUL and _is_misaligned(node)}
    odd = {node: own for node, own in odd.items() if own and _is_worth_padding(node, own, processor, replicas)}
    if not odd:
        return graph
    padder = _Padder(graph)
    for node in graph.nodes:
        if node in odd:
            padder.add_padded(node, odd[node])
        else:
            padder.add(node)
    return graph.with_nodes(padder.nodes)


def _is_misaligned(product: Node) -> bool:
    is_half = product.inputs[0].dtype in dtypes.HALF_PRECISION
    return is_half and any(x.shape[-1] % _MULTIPLE for x in (*product.inputs, product.output))


def _labels(product: Node) -> list[Sequence[Hashable]]:
    """The axis labels of a matmul's operands, and then of its result. A bias has those of the result's columns."""
    attrs = {key: product.attrs[key] for key in ("flip", "dtype")}
    a, b, y = axes.labels(Node(MATMUL, product.inputs[:2], product.outputs, attrs))
    return [a, b, *([*[None] * (bias.ndim - 1), y[-1]] for bias in product.inputs[2:]), y]


def _odd_labels(product: Node, graph: Graph) -> set[Hashable]:
    """The labels of the axes that misalign a row. Empty if one of them is split between replicas, or has size 1."""
    rows = list(zip((*product.inputs, product.output), _labels(product), strict=True))
    odd = {labels[-1] for x, labels in rows if x.shape[-1] % _MULTIPLE}
    split = {labels[layout.axis] for x, labels in rows if isinstance(layout := graph.layouts.get(x), Split | Sharded)}
    return set() if odd & {None, *split} else odd


def _is_worth_padding(product: Node, odd: set[Hashable], processor: Processor, replicas: int) -> bool:
    assert MATMUL.cost
    # The result is not copied: its readers take a slice of it.
    copied = [x for x, labels in zip(product.inputs, _labels(product), strict=False) if not odd.isdisjoint(labels)]
    computing = 2 * MATMUL.cost(*product.inputs, product.output) / processor.half_flops
    reading = sum(x.nbytes for x in (*product.inputs, product.output)) / processor.memory_bytes
    saving = max((_SLOWDOWN - 1) * computing, (_THIN_SLOWDOWN - 1) * reading) / replicas
    return saving > sum(_COPY_LAUNCH_SECONDS + x.nbytes / processor.memory_bytes / replicas for x in copied) * 2


def _keeps_rows(node: Node) -> bool:
    return node.op is RESHAPE and not is_barrier(node) and node.output.shape[-1:] == node.inputs[0].shape[-1:]


class _Padder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[Node]()
        self.makers = graph.producers()
        self.padded: dict[tuple[Tensor, Hashable], Tensor] = {}
        self.wider: dict[Tensor, Tensor] = {}  # the padded tensor that each result is a slice of

    def add(self, node: Node) -> None:
        """Add a node. A reshape that keeps the last axis is done on the padded tensor, or it would need a copy."""
        if (wide := self.wider.get(node.inputs[0]) if _keeps_rows(node) else None) is None:
            self.nodes.append(node)
            return
        reshaped = Tensor((*node.output.shape[:-1], wide.shape[-1]), wide.dtype)
        self.graph.layouts[reshaped] = self.graph.layouts.get(node.output)
        self.nodes.append(reshaping(wide, reshaped))
        self.define_as_part(node.output, reshaped)

    def add_padded(self, product: Node, odd: set[Hashable]) -> None:
        operands = (self.pad(x, labels, odd) for x, labels in zip(product.inputs, _labels(product), strict=False))
        self.nodes.append(
            self.graph.new_node(MATMUL, list(operands), self.graph.layouts.get(product.output), **product.attrs)
        )
        self.define_as_part(product.output, self.nodes[-1].output)

    def pad(self, x: Tensor, labels: Sequence[Hashable], odd: set[Hashable]) -> Tensor:
        places = tuple(
            (range(size), size + -size % _MULTIPLE) if label in odd else None
            for size, label in zip(x.shape, labels, strict=True)
        )
        if any(places) and (x, places) not in self.padded:
            self.padded[x, places] = self.pad_at_source(x, places)
        return self.padded.get((x, places), x)

    def pad_at_source(self, x: Tensor, places: _Places) -> Tensor:
        """Pad `x` above any reshape that keeps the last axis, so that its kernel can write into the padded tensor."""
        maker, layout = self.makers.get(x), self.graph.layouts.get(x)
        if maker and _keeps_rows(maker) and not any(places[:-1]):
            source = maker.inputs[0]
            wide = self.pad_at_source(source, (*[None] * (source.ndim - 1), places[-1]))
            node = self.graph.new_node(RESHAPE, [wide], layout, shape=(*x.shape[:-1], wide.shape[-1]))
        else:
            node = self.graph.new_node(PAD, [x], layout, places=places, value=0)
        self.nodes.append(node)
        return node.output

    def define_as_part(self, y: Tensor, padded: Tensor) -> None:
        ranges = tuple(None if size == more else range(size) for size, more in zip(y.shape, padded.shape, strict=True))
        self.nodes.append(Node(SLICE, (padded,), (y,), {"ranges": ranges}) if any(ranges) else reshaping(padded, y))
        if ranges[-1] and not any(ranges[:-1]):
            self.wider[y] = padded
