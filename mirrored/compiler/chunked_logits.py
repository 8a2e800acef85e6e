"""Computing a large vocabulary's logits a chunk of rows at a time, so that they are never held whole.

A chunk goes through the matmul, the loss, the metrics and the gradient before the next is made. The primitives'
partition rules say how each node splits, as they do for replicas, so this pass knows no particular loss. Per-row
results are concatenated, and results over all rows, such as the kernel's gradient, are added up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mirrored.compiler import axes
from mirrored.compiler.graph import Graph, GraphRewriter
from mirrored.compiler.layouts import Layout, Partial, Split, even_parts, local_shape, reshaped_split
from mirrored.compiler.partition import split_along
from mirrored.compiler.primitives import STORE
from mirrored.compiler.walks import ancestors, closure
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST
from mirrored.graph.matmul import MATMUL
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.shapes import CONCATENATE, RESHAPE, SLICE, reshaping
from mirrored.graph.tensor import Node, Shape, Tensor

_LEAST_CHUNK_BYTES = 4 << 20  # on each replica: a smaller one would not keep a card busy
_LEAST_CHUNKS, _MOST_CHUNKS = 3, 32  # fewer save no more than the running sum of the kernel's gradient takes
_MOST_PASSES = 2  # a gradient that depends on the loss of all the rows needs the logits a second time


def chunk_logits(graph: Graph, replicas: int) -> Graph:
    """Rewrite large logits in chunks. The graph is unchanged if it has none, or needs them whole, as in `predict`."""
    consumers = graph.consumers()
    for product in (node for node in graph.nodes if node.op is MATMUL and node.output.ndim == 2):
        logits = product.output
        if (count := _chunk_count(product, replicas if graph.layouts.get(logits) else 1)) < _LEAST_CHUNKS:
            continue
        wide = closure([logits], lambda x: [n.output for n in consumers[x] if _is_like(n.output, x)])
        if any(n.op.is_reduction and n.attrs["axes"] == (x.ndim - 1,) for x in wide for n in consumers[x]):
            tries = (_in_chunks(graph, logits, split, count) for split in _row_splits(graph, logits, list(wide)))
            graph = next(filter(None, tries), graph)
    return graph


def _chunk_count(product: Node, replicas: int) -> int:
    """How many chunks to use. Each costs a pass over the kernel's gradient, so none is smaller than that."""
    (rows, classes), kernel = product.output.shape, product.inputs[1]
    is_wide = classes >= 4 * kernel.size // max(classes, 1)
    chunks = product.output.nbytes // replicas // max(4 * kernel.size, _LEAST_CHUNK_BYTES)
    return min(chunks, rows, _MOST_CHUNKS) if is_wide else 1


def _is_like(x: Tensor, logits: Tensor) -> bool:
    return x.size == logits.size and x.shape[-1] == logits.shape[-1]


def _length(x: Tensor, split: Split) -> int:
    return x.shape[split.axis] // (split.outer * split.inner)


def _row_splits(graph: Graph, logits: Tensor, wide: Sequence[Tensor]) -> list[Split]:
    """The ways to cut the rows, finest first. The batch axis is not cut if it is split between replicas."""
    found = []
    for x in wide:
        batch = graph.layouts.get(x)
        for axis in range(x.ndim - 1):
            is_batch = isinstance(batch, Split) and batch.axis == axis
            outer = x.shape[axis] // batch.inner if is_batch and isinstance(batch, Split) else 1
            found.append(reshaped_split(x.shape, Split(axis, outer), logits.shape))
    splits = (split for split in dict.fromkeys(found) if split and _length(logits, split) >= 2 * _LEAST_CHUNKS)
    return sorted(splits, key=lambda split: -_length(logits, split))


def _in_chunks(graph: Graph, logits: Tensor, split: Split, count: int) -> Graph | None:
    """The graph with these logits computed in chunks, or None if something would still need them whole."""
    chunks = even_parts(length := _length(logits, split), min(count, length // 2))
    for _ in range(_MOST_PASSES):
        graph = _Chunker(graph, logits, split).run(chunks)
        if logits not in graph.producers():
            return replace(graph, has_chunks=True)
    return None


def _splits(node: Node, index: int, split: Split) -> list[Layout] | None:
    """How the operands and results are cut if tensor `index` of them is cut so. None if the node does not allow it."""
    tensors = (*node.inputs, *node.outputs)
    if node.op is RESHAPE:
        other = reshaped_split(tensors[index].shape, split, tensors[1 - index].shape)
        return None if other is None else [other, split] if index else [split, other]
    label = axes.labels(node)[index][split.axis]
    return None if label is None or node.op is STORE or node.op.has_effects else split_along(node, label, split)


class _Chunker(GraphRewriter):
    """One pass over the logits, which does all that can be done with a chunk before the next exists."""

    def __init__(self, graph: Graph, logits: Tensor, split: Split) -> None:
        super().__init__(graph)
        self.logits, self.makers = logits, graph.producers()
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.start = self.order[self.makers[logits]]
        self.members = self._members(split)
        self.pieces: dict[tuple[Tensor, Layout, range], Tensor] = {}

    def _members(self, split: Split) -> dict[Node, list[Layout]]:
        """The nodes that run on each chunk, and how their tensors are cut: those that read logits, or lead to that."""
        product = self.graph.nodes[self.start]
        found, cut = {product: _splits(product, 2, split) or []}, dict[Tensor, Layout]({self.logits: split})
        for node in self.graph.nodes[self.start + 1 :]:
            if not (given := {index: cut[x] for index, x in enumerate(node.inputs) if x in cut}):
                continue
            index, first = next(iter(given.items()))
            splits = _splits(node, index, first) if isinstance(first, Split) else None
            if splits and all(isinstance(how, Split) and splits[at] == how for at, how in given.items()):
                found[node] = splits
            cut.update(zip(node.outputs, found[node][len(node.inputs) :] if node in found else (), strict=False))
            cut.update({y: None for y in node.outputs if node not in found})  # which must wait for all the chunks
        wanted = [node.output for node in found if any(_is_like(x, self.logits) for x in node.inputs)]
        kept = ancestors(wanted, lambda x: node if (node := self.makers.get(x)) in found else None, self.order)
        return {node: found[node] for node in kept}

    def run(self, chunks: Sequence[range]) -> Graph:
        so_far: dict[Tensor, list[Tensor]] = {}
        for chunk in chunks:
            for node, splits in self.members.items():
                self.add_piece(node, splits, chunk)
                for y, how in self.results(node):
                    pieces = [*so_far.get(y, ()), self.pieces[y, how, chunk]]
                    so_far[y] = self.summed(pieces, how) if isinstance(how, Partial) else pieces
        for node in self.members:
            for y, how in self.results(node):
                self.define(y, how, so_far[y])
        return self.graph.with_nodes(self.in_place())

    def results(self, node: Node) -> Iterator[tuple[Tensor, Layout]]:
        """The node's results that are smaller than the logits. Larger ones keep their nodes, for a later pass."""
        pairs = zip(node.outputs, self.members[node][len(node.inputs) :], strict=True)
        return iter(pairs if not any(_is_like(y, self.logits) for y in node.outputs) else ())

    def in_place(self) -> list[Node]:
        """The new list of nodes. The chunks go where the matmul was, after their other inputs, such as weights."""

        def still_to_come(x: Tensor) -> Node | None:
            return node if (node := self.makers.get(x)) and self.order[node] >= self.start else None

        early = ancestors((x for node in self.nodes for x in node.inputs), still_to_come, self.order)
        done = {*early, *(node for node in self.members if any(self.results(node)))}
        rest = (node for node in self.graph.nodes[self.start :] if node not in done)
        return [*self.graph.nodes[: self.start], *early, *self.nodes, *rest]

    def add_piece(self, node: Node, splits: Sequence[Layout], chunk: range) -> None:
        inputs = [self.piece(x, how, chunk) for x, how in zip(node.inputs, splits, strict=False)]
        results, attrs = list(zip(node.outputs, splits[len(inputs) :], strict=True)), dict(node.attrs)
        if "shape" in attrs:
            attrs["shape"] = local_shape(node.output.shape, results[0][1], 0, len(chunk))
        if node.op is MATMUL and isinstance(splits[-1], Partial):
            attrs["dtype"] = dtypes.widened(node.output.dtype)  # so that the total is rounded once
        self.nodes.append(Node.of(node.op, inputs, **attrs))
        for (y, how), piece in zip(results, self.nodes[-1].outputs, strict=True):
            self.pieces[y, how, chunk], piece.scope = piece, y.scope
            self.graph.layouts[piece] = self.layout_of_piece(y, how, len(chunk))

    def piece(self, x: Tensor, how: Layout, chunk: range) -> Tensor:
        """An operand's part in a chunk. One as large as the logits, such as one-hot labels, is made in chunks too."""
        if not isinstance(how, Split):
            return x
        if (x, how, chunk) not in self.pieces:
            node = self.makers.get(x) if _is_like(x, self.logits) else None
            if node and (splits := _splits(node, len(node.inputs) + node.outputs.index(x), how)):
                self.add_piece(node, splits, chunk)
            else:
                self.pieces[x, how, chunk] = self.sliced(x, how, chunk)
        return self.pieces[x, how, chunk]

    def sliced(self, x: Tensor, split: Split, chunk: range) -> Tensor:
        whole = self.reshaped(x, _unfolded(x.shape, split, _length(x, split)))
        ranges = tuple(chunk if axis == split.axis + 1 else None for axis in range(whole.ndim))
        part = self.add(SLICE, [whole], self.graph.layouts[whole], ranges=ranges)
        return self.reshaped(part, local_shape(x.shape, split, 0, len(chunk)))

    def summed(self, pieces: list[Tensor], how: Partial) -> list[Tensor]:
        """Add the pieces now, in a kernel of their own. Fusion would otherwise keep them all for one sum at the end."""
        if len(pieces) == 1:
            return pieces
        layout = self.graph.layouts[pieces[0]]
        total = self.add(PRIMITIVES[PRIMITIVES[how.op].joined_by], pieces, layout)
        return [self.add(CAST, [total], layout, dtype=total.dtype, alone=True)]

    def define(self, y: Tensor, how: Layout, pieces: list[Tensor]) -> None:
        """Define `y` as the concatenation of its pieces, or as their total."""
        if isinstance(how, Split):
            parts = [self.reshaped(x, _unfolded(y.shape, how, _length(x, how))) for x in pieces]
            pieces = [self.add(CONCATENATE, parts, self.graph.layouts[parts[0]], axis=how.axis + 1)]
        (whole,) = pieces
        self.nodes.append(
            reshaping(whole, y) if whole.dtype == y.dtype else Node(CAST, (whole,), (y,), {"dtype": y.dtype})
        )

    def layout_of_piece(self, x: Tensor, how: Layout, length: int) -> Layout:
        """Where the batch lies in a piece of `x`."""
        batch = self.graph.layouts.get(x)
        if not isinstance(batch, Split) or not isinstance(how, Split):
            return batch
        unfolded = reshaped_split(x.shape, batch, _unfolded(x.shape, how, _length(x, how)))
        assert unfolded
        return reshaped_split(_unfolded(x.shape, how, length), unfolded, local_shape(x.shape, how, 0, length))

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        layout = self.graph.layouts.get(x)
        moved = reshaped_split(x.shape, layout, shape) if isinstance(layout, Split) else layout
        return self.add(RESHAPE, [x], moved, shape=shape)


def _unfolded(shape: Shape, split: Split, length: int) -> Shape:
    """The shape in which what is cut, of this length, is an axis of its own: the one after `split.axis`."""
    return (*shape[: split.axis], split.outer, length, split.inner, *shape[split.axis + 1 :])
