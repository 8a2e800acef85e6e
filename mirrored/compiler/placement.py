"""Letting kernels write their results where they are wanted, so that no copy has to follow."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import ALL_REDUCE, FUSED
from mirrored.compiler.program import Slot, aligned
from mirrored.graph.primitive import Kind
from mirrored.graph.shapes import CONCATENATE, PAD, RESHAPE, splits_of
from mirrored.graph.tensor import Node, Shape, Tensor
from mirrored.graph.updating import UPDATE_SLICE

_OWN_KERNELS = (Kind.KERNEL, Kind.LIBRARY)


class Part(NamedTuple):
    """A tensor's place in a concatenation: `span` along `axis` of `whole`."""

    whole: Tensor
    axis: int
    span: range
    shape: Shape  # of that place, which the tensor may have in another form
    may_be_strided: bool


def direct_stores(graph: Graph) -> dict[Tensor, Slot]:
    """The stores that can go straight into their slots, because nothing reads the old value afterwards."""
    return {
        y: slot
        for node, read_later in _with_later_reads(graph)
        for y, slot in node.attrs.get("slots", {}).items()
        if slot not in read_later
    }


def needless_stores(graph: Graph) -> dict[Node, tuple[Tensor, Slot]]:
    """The stores that would only copy a kernel's result to an output of the step, each with that result and slot.

    The kernel can write there itself, but only to one slot.
    """
    made = {y for node in graph.nodes if node.op is FUSED or node.op.kind in _OWN_KERNELS for y in node.outputs}
    stores = {
        x: (node, slot)
        for node in graph.nodes
        if node.op is FUSED and node.attrs["kernel"].is_copy
        for y, slot in node.attrs["slots"].items()
        if slot.kind == "output" and (x := _unreshaped(graph, node.inputs[0])) in made and x.size == y.size
    }
    return {node: (x, slot) for x, (node, slot) in stores.items()}


def direct_results(body: Graph, carries: int, aligned: Sequence[bool]) -> dict[Tensor, int]:
    """The tensors that a body can compute in the place of one of its results, and that result's number.

    The first `carries` results take the places of as many inputs, so nothing may read such an input afterwards.
    """
    numbers = {_unreshaped(body, y): n for n, y in enumerate(body.nodes[-1].inputs) if aligned[n]}
    in_buckets = {body.base(x) for node in body.nodes if node.op is ALL_REDUCE for x in (*node.inputs, *node.outputs)}
    slots = list(body.sources.values())
    direct = {}
    for node, read_later in _with_later_reads(body):
        for y in node.outputs:
            if y in numbers and y not in in_buckets and (numbers[y] >= carries or slots[numbers[y]] not in read_later):
                direct[y] = numbers[y]
        if node.op is UPDATE_SLICE and node.output in direct and node.inputs[0] not in read_later:
            numbers[node.inputs[0]] = direct[node.output]  # so a chain of updates stays in one place
    return direct


def _with_later_reads(graph: Graph) -> Iterator[tuple[Node, set[Slot | Tensor]]]:
    """Each node, last first, with the tensors that are still read after it starts to write. Sources go by slot."""
    read_later: set[Slot | Tensor] = set()
    for node in reversed(graph.nodes):
        read = [graph.sources.get(base, base) for base in map(graph.base, node.inputs)]
        # A pointwise kernel reads each element before it overwrites it, unless it reads through a view.
        safe = len(read) if _is_pointwise(node) else int(node.op is UPDATE_SLICE)
        read_later.update(read[safe:], (each for each, x in zip(read, node.inputs, strict=True) if x in graph.views))
        yield node, read_later
        read_later.update(read)


def _unreshaped(graph: Graph, x: Tensor) -> Tensor:
    while x in graph.views and graph.views[x].op is RESHAPE:
        x = graph.views[x].inputs[0]
    return x


def bucket_offsets(bucket: Node) -> list[int]:
    """Where each operand of an all-reduce lies in its one flat buffer, and then the size of that."""
    return [0, *accumulate(aligned(x.nbytes) for x in bucket.inputs)]


def concatenated_parts(graph: Graph, placed: Collection[Tensor]) -> dict[Tensor, Part]:
    """The results that can be written straight into their concatenation. Those in `placed` have a slot."""
    made = {y for node in graph.nodes if not node.op.is_collective for y in node.outputs}
    dense = _read_or_written_densely(graph)
    parts = {}
    for node in graph.nodes:
        if node.op is not CONCATENATE or node.output in placed:
            continue
        axis = node.attrs["axis"]
        for operand, stop in zip(node.inputs, accumulate(x.shape[axis] for x in node.inputs), strict=True):
            span, x = range(stop - operand.shape[axis], stop), _unreshaped(graph, operand)
            if span and x in made and x not in placed:
                may_be_strided = x not in dense and splits_of(operand.shape, x.shape) is not None
                parts[x] = Part(node.output, axis, span, operand.shape, may_be_strided)
                if may_be_strided:  # a reshape that merges axes cannot be worked out from strides
                    parts[operand] = parts[x]
    return parts


def _read_or_written_densely(graph: Graph) -> set[Tensor]:
    """The tensors that must be contiguous. Generated kernels take any strides, as does one concatenation."""
    dense, joined = set[Tensor](), set[Tensor]()
    for node in graph.nodes:
        for x in node.inputs:
            base = graph.base(x)
            if node.op is CONCATENATE and base not in joined and _unreshaped(graph, x) is base:
                joined.add(base)
            elif node.op is not FUSED or x is not base:
                dense.add(base)
        dense.update(() if node.op in (CONCATENATE, FUSED) or node.op.writes_strided else node.outputs)
    return dense


def padded_parts(graph: Graph, placed: Collection[Tensor]) -> dict[Tensor, Node]:
    """The results that a generated kernel can write straight into a padded tensor, each with its "pad" node."""
    pads = {node.inputs[0]: node for node in graph.nodes if node.op is PAD and node.output not in placed}
    made = {y for node in graph.nodes if node.op is FUSED for y in node.outputs if y in pads and y not in placed}
    for node in graph.nodes if made else ():
        takes_strides = node.op is FUSED or node in pads.values()
        made -= {graph.base(x) for x in node.inputs if x in graph.views or not takes_strides}
    return {x: pads[x] for x in made if all(not place or place[0].step == 1 for place in pads[x].attrs["places"])}


def _is_pointwise(node: Node) -> bool:
    return node.op is FUSED and not node.attrs["kernel"].axes
