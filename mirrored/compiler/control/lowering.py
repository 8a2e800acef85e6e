"""A loop or a branch as one instruction, which holds the instructions of its bodies.

It lists every buffer of its operands and results, so those stay allocated for as long as it runs. A carry lives in the
node's result, and is updated in place. A scan's body sees each sequence through a "cursor", a slot that stands for
the present step's slice.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from mirrored.compiler import fused_kernels, placement
from mirrored.compiler.exchange.collectives import Collectives
from mirrored.compiler.graph import Graph
from mirrored.compiler.program import ALIGNMENT, HOST_CALL_SLOT, Buffer, Instruction, Places, Slot, StreamId
from mirrored.graph.control.scan import SCAN, in_groups
from mirrored.graph.tensor import Node, Tensor


class Lowering(Protocol):
    """What this module needs of the lowering of the graph that the node is in."""

    collectives: Collectives
    all_shards: tuple[range, ...]

    def buffers(self, x: Tensor, slot: Slot | None = None) -> Places: ...
    @property
    def new_slot(self) -> Callable[[str], Slot]: ...
    def instructions(self, node: Node) -> Iterator[Instruction]: ...
    def nested(
        self, body: Graph, arguments: Sequence[Places], homes: dict[Tensor, Places], keep_whole: set[Tensor]
    ) -> "Lowering": ...


class _Target(NamedTuple):
    """Where a body's result must end up."""

    places: Places
    is_aligned: bool = True  # as kernels assume of what they write


def lower_control(node: Node, outer: Lowering) -> Iterator[Instruction]:
    """The instructions for a loop or a branch: copies of the initial carries, then one that holds the bodies."""
    carries = node.attrs.get("carries", 0)
    operands, results = (list(map(outer.buffers, tensors)) for tensors in (node.inputs, node.outputs))
    for result, init in zip(results[:carries], operands, strict=False):
        yield from map(fused_kernels.assign, result, init)
    operands[:carries] = results[:carries]
    if node.op is SCAN:
        attrs = _scan(node, operands, results, outer)
    else:
        targets = list(map(_Target, results))
        attrs = {"bodies": [_body(body, operands, targets, carries, outer) for body in node.attrs["bodies"]]}
    inputs, outputs = (tuple(buffer for places in group for buffer in places) for group in (operands, results))
    yield Instruction(node.op.name, StreamId(0), inputs, outputs, attrs)


def lower_host_call(node: Node, outer: Lowering) -> Iterator[Instruction]:
    """The instructions for a primitive that the host runs.

    The host reads and writes whole slots of the first replica, which then broadcasts the results.
    """

    def in_own_slot(x: Tensor) -> Buffer:
        place = outer.buffers(x)[0]
        return Buffer.dense(place.replica, outer.new_slot(HOST_CALL_SLOT), place.shape, place.dtype)

    read, written = (tuple(map(in_own_slot, tensors)) for tensors in (node.inputs, node.outputs))
    yield from (fused_kernels.assign(own, outer.buffers(x)[0]) for own, x in zip(read, node.inputs, strict=True))
    yield Instruction(node.op.name, StreamId(0), read, written, node.attrs)
    for own, y in zip(written, node.outputs, strict=True):
        shared = outer.buffers(y, outer.new_slot("temporary"))
        yield fused_kernels.assign(shared[0], own)
        yield from outer.collectives.broadcast(shared, 0) if y.size and len(outer.all_shards) > 1 else ()
        yield from map(fused_kernels.assign, outer.buffers(y), shared)


def _scan(node: Node, operands: list[Places], results: list[Places], outer: Lowering) -> dict[str, object]:
    """The attributes of a scan's instruction. `cursors` maps each cursor to the sequence that it moves along."""
    carries, length = node.attrs["carries"], node.attrs["length"]
    cursors: dict[Slot, Places] = {}

    def present_slice(sequence: Places) -> _Target:
        cursors[slot := outer.new_slot("cursor")] = sequence
        places = tuple(Buffer.dense(whole.replica, slot, whole.shape[1:], whole.dtype) for whole in sequence)
        return _Target(places, length == 1 or all(place.nbytes % ALIGNMENT == 0 for place in places))

    held, sequences, fixed = in_groups(operands, carries, node.attrs["sequences"])
    copies, slices = list[Instruction](), []
    for places, is_aligned in map(present_slice, sequences):
        slices.append(places if is_aligned else _copied(places, outer.new_slot, copies))
    targets = [*map(_Target, held), *map(present_slice, results[carries:])]
    body = _useful(copies) + _body(node.attrs["bodies"][0], [*held, *slices, *fixed], targets, carries, outer)
    steps = range(length)[:: -1 if node.attrs["reverse"] else 1]
    return {"bodies": [body], "cursors": cursors, "steps": steps}


def _body(
    body: Graph, arguments: list[Places], targets: list[_Target], carries: int, outer: Lowering
) -> list[Instruction]:
    """Lower a body, and copy to their `targets` the results that it cannot compute there directly."""
    *nodes, last = body.nodes
    direct = placement.direct_results(body, carries, [target.is_aligned for target in targets])
    # The parts of a concatenation are written early, perhaps while the old carry is still needed.
    keep_whole = {x for x, number in direct.items() if number < carries}
    inner = outer.nested(body, arguments, {x: targets[number].places for x, number in direct.items()}, keep_whole)
    instructions = [instruction for node in nodes for instruction in inner.instructions(node)]
    old_carries, sources = set(body.inputs[:carries]), list(map(inner.buffers, last.inputs))
    moving = [n for n, target in enumerate(targets) if not all(map(Buffer.is_at, sources[n], target.places))]
    for n in moving:  # one carry may take the old value of another
        if n < carries and body.base(last.inputs[n]) in old_carries:
            sources[n] = _copied(sources[n], outer.new_slot, instructions)
    for n in reversed(moving):  # the carries last, since a stacked value may be an old one too
        instructions += map(fused_kernels.assign, targets[n].places, sources[n])
    return _useful(instructions)


def _copied(places: Places, new_slot: Callable[[str], Slot], instructions: list[Instruction]) -> Places:
    """Copy into a new temporary, by appending to `instructions`, and return its buffers."""
    slot = new_slot("temporary")
    copies = tuple(Buffer.dense(place.replica, slot, place.shape, place.dtype) for place in places)
    instructions += map(fused_kernels.assign, copies, places)
    return copies


def _useful(instructions: list[Instruction]) -> list[Instruction]:
    return [instruction for instruction in instructions if instruction.has_effect]
