"""Sharding the optimizer's update, as ZeRO does: each replica sums one shard of a gradient, and updates only that.

Adam moves some 30 bytes a parameter, and otherwise that time would not shrink with more replicas. The new state stays
in shards. What the forward pass reads is gathered beside the remaining updates, or else beside the next step's first
layers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mirrored.compiler.compression import unwidened
from mirrored.compiler.costs import Costs, instruction_seconds
from mirrored.compiler.graph import Graph, GraphRewriter, stored_state
from mirrored.compiler.layouts import Partial, Sharded, even_parts
from mirrored.compiler.primitives import ALL_REDUCE, SHARD, STORE
from mirrored.compiler.program import Instruction, Slot, StreamId
from mirrored.compiler.sharded_tables import as_lookups, by_rows, look_up_in_shards, scatter_into_own_rows
from mirrored.compiler.walks import closure
from mirrored.graph.elementwise import BROADCAST, CAST
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.matmul import MATMUL
from mirrored.graph.reductions import ALL_FINITE, MAX_ABS
from mirrored.graph.shapes import RESHAPE, reshaping
from mirrored.graph.tensor import Node, Shape, Tensor

_ALIGNED_ELEMENTS = 64
_LEAST_SHARDED_ELEMENTS = 4096  # a smaller variable is not worth a gather
_ALIGNED_ROWS = 8  # for the tensor cores


def shard_updates(graph: Graph, rows: tuple[range, ...], costs: Costs) -> Graph:
    """Shard each elementwise update of a weight for which that saves time. Replicas have these `rows`.

    A table of which a step only looks up a few rows is never gathered.
    """
    finder, shards, tables = _Finder(graph), {}, {}
    for node in graph.nodes:
        if stored_state(node) in graph.weights and node.output.dtype == "float32" and not graph.accumulators:
            update, layout = finder.update(node.inputs[0]), sharded_layout(node.output.shape, costs.replicas)
            if update and all(layout.parts) and finder.saving(update, layout, costs) > 0:
                shards.update(dict.fromkeys(update.values, layout))
                if as_lookups(finder.other_readers(node, update), layout, finder.consumers):
                    tables[node.attrs["slot"].number] = layout
    graph = _Rewriter(graph, shards).run() if shards else graph
    return look_up_in_shards(graph, rows, tables) if tables else graph


def state_layout(shape: Shape, replicas: int) -> Sharded | None:
    """A variable's layout under sharded state, or None if it is small. All programs agree, as only shape counts."""
    return sharded_layout(shape, replicas) if math.prod(shape) >= _LEAST_SHARDED_ELEMENTS else None


def with_sharded_state(graph: Graph, replicas: int, local_sums: frozenset[int]) -> Graph:
    """Decide to keep every large variable in shards, except the accumulators in `local_sums`.

    Any other accumulator counts as a weight from here on: every step exchanges the gradients that go into it.
    """
    state = {slot.number: x for x, slot in graph.sources.items() if slot.kind == "state"}
    state = {number: x for number, x in state.items() if number not in local_sums}
    layouts = {number: layout for number, x in state.items() if (layout := state_layout(x.shape, replicas))}
    weights = graph.weights | (graph.accumulators - local_sums)
    return replace(graph, sharded_state=layouts, weights=weights, accumulators=local_sums)


def shard_all_updates(graph: Graph) -> Graph:
    """Store each variable of `sharded_state` in shards, whatever that costs.

    An update that needs all of a weight, as a constraint does, is done on every replica, and each keeps its part.
    """
    layouts = graph.sharded_state
    finder, shards = _Finder(graph), dict[Tensor, Sharded]()
    for node in graph.nodes:
        if (number := stored_state(node)) in layouts and (update := finder.update(node.inputs[0])):
            shards.update(dict.fromkeys(update.values, layouts[number]))
    return _Rewriter(graph, shards).run()


def hidden_by_updates(instructions: Sequence[Instruction], sizes: Mapping[Slot, int], costs: Costs) -> list[Slot]:
    """The sharded variables whose all-gathers can overlap the remaining updates without lengthening the step."""
    now, ready = 0.0, {}
    for instruction in instructions:
        if instruction.stream == StreamId(0):
            now += instruction_seconds(instruction, costs.processor)
            ready.update({buffer.slot: now for buffer in instruction.outputs if buffer.slot in sizes})
    hidden, busy_until = [], 0.0
    for slot in sorted(ready, key=ready.__getitem__):
        if (end := max(busy_until, ready[slot]) + costs.pulling(sizes[slot])) <= now:
            hidden.append(slot)
            busy_until = end
    return hidden


def sharded_layout(shape: Shape, replicas: int) -> Sharded:
    """The shards of a flat variable. They depend only on these arguments, so all batch sizes share them."""
    size, rows = math.prod(shape), math.lcm(math.prod(shape[-1:]) * _ALIGNED_ROWS, _ALIGNED_ELEMENTS)
    unit = rows if size % (rows * replicas) == 0 or size >= 16 * rows * replicas else _ALIGNED_ELEMENTS
    parts = even_parts(-(-size // max(unit, 1)), replicas)
    return Sharded(0, tuple(range(size)[part.start * unit : part.stop * unit] for part in parts))


def _is_pointwise(node: Node) -> bool:
    by_element = node.op is RESHAPE or (node.op.is_elementwise and node.op is not STORE)
    return by_element and all(x.size in (1, node.output.size) for x in node.inputs)


def _is_sum(node: Node) -> bool:
    return node.op is ALL_REDUCE and node.attrs["reduction"] == "sum"


def _takes_shards(node: Node) -> bool:
    """Whether the node can work on shards of its operands: it stores a variable, or reduces to one number."""
    is_total = node.op in (ALL_FINITE, MAX_ABS) or (node.op.is_reduction and node.output.size == 1)
    return is_total or stored_state(node) is not None


class _Update(NamedTuple):
    """The elementwise computation from a weight's gradients to its new value."""

    gradients: list[Node]
    values: dict[Tensor, None]  # the gradients, and all that follows from them element by element
    operands: dict[Tensor, None]  # what the new weight is made of


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.makers, self.consumers = graph.producers(), graph.consumers()
        self.sources = {slot: x for x, slot in graph.sources.items()}

    def update(self, weight: Tensor) -> _Update | None:
        """The update that gives this new value, or None if something needs all of it or of its gradient."""
        operands = closure([weight], self._operands)
        gradients = [node for x in operands if (node := self.makers.get(x)) and not _is_pointwise(node)]
        if any(node.op.is_elementwise for node in gradients):  # a broadcast, as of a constraint's norms
            return None
        if any(node.op.is_control_flow for node in gradients):  # which has other results too
            return None
        values = closure((node.output for node in gradients), self._results)
        users = [node for x in values for node in self.consumers[x]]
        is_closed = gradients and all(_is_pointwise(node) or _takes_shards(node) for node in users)
        return _Update(gradients, values, operands) if is_closed else None

    def _operands(self, x: Tensor) -> list[Tensor]:
        node = self.makers.get(x)
        return [y for y in node.inputs if y.size > 1] if node and _is_pointwise(node) else []

    def _results(self, x: Tensor) -> list[Tensor]:
        return [node.output for node in self.consumers[x] if _is_pointwise(node)]

    def other_readers(self, store: Node, update: _Update) -> list[Node]:
        """The readers of the variable's old value that are no part of the update."""
        readers = self.consumers[self.sources[store.attrs["slot"]]]
        return [node for node in readers if node.output not in update.values and node.output not in update.operands]

    def saving(self, update: _Update, layout: Sharded, costs: Costs) -> float:
        """The estimated seconds that sharding this update saves. It is negative if sharding costs more."""
        stores = [node for x in update.values for node in self.consumers[x] if node.op is STORE]
        others = 1 - 1 / costs.replicas
        saving = others * costs.passing(sum(2 * node.output.nbytes for node in stores))
        for node in update.gradients:
            saving += others * costs.passing(node.output.nbytes)
            if node.op is ALL_REDUCE:
                sent = 2 * node.output.size if node.attrs.get("sent_as") else node.output.nbytes
                saving += costs.reducing(sent) - costs.scattering(min(sent, unwidened(node, self.makers).nbytes))
            elif node.op is MATMUL:
                saving += others * instruction_seconds(node, costs.processor)
        for store in stores:
            lookups = as_lookups(self.other_readers(store, update), layout, self.consumers)
            if lookups is None:
                saving -= costs.gathering(store.output.nbytes)
            else:  # the indices are gathered and the rows are summed, while the products wait
                saving -= sum(costs.pulling(n.inputs[1].nbytes) + 2 * costs.pulling(n.output.nbytes) for n in lookups)
        return saving


class _Rewriter(GraphRewriter):
    """Adds the computation of shards beside that of whole tensors. Dead code elimination drops what is unused."""

    def __init__(self, graph: Graph, shards: dict[Tensor, Sharded]) -> None:
        super().__init__(replace(graph, sources=dict(graph.sources)))
        self.shards, self.makers = shards, graph.producers()
        self.known: dict[tuple[int, Sharded], Tensor] = {}
        # What follows from sharded variables alone, element by element, such as the squares in a penalty.
        self.from_state = {
            x: layout
            for x, slot in graph.sources.items()
            if slot.kind == "state" and (layout := graph.sharded_state.get(slot.number)) and not graph.layouts.get(x)
        }

    def run(self) -> Graph:
        sums = (n for n in self.graph.nodes if _is_sum(n) and n.output in self.shards)
        totals = {unwidened(node, self.makers): node.output for node in sums}
        for node in self.graph.nodes:
            if _takes_shards(node) and any(layouts := self.operand_layouts(node)):
                self.finish(node, layouts)
                continue
            self.nodes.append(node)
            large = [self.from_state.get(x) for x in node.inputs if not self.is_one_number(x)]
            if _is_pointwise(node) and large and all(large) and large[0]:
                self.from_state[node.output] = large[0]
            # Now, so that nothing recurses far, and so that a gradient sets off as soon as it is made.
            for x in (node.output, *(totals[y] for y in node.outputs if y in totals)):
                if x in self.shards:
                    self.shard(x, self.shards[x])
        return self.graph.with_nodes(self.nodes)

    def is_one_number(self, x: Tensor) -> bool:
        """Whether `x` is a scalar or the broadcast of one, as the gradient of a penalty's sum is."""
        node = self.makers.get(x)
        return (node.inputs[0] if node and node.op is BROADCAST else x).size == 1

    def operand_layouts(self, node: Node) -> list[Sharded | None]:
        """For a node that can work on shards: the layout in which to take each operand, or None for whole."""
        if (number := stored_state(node)) is not None and self.graph.sharded_state:
            return [self.graph.sharded_state.get(number)]
        return [self.shards.get(x) or self.from_state.get(x) for x in node.inputs]

    def finish(self, node: Node, layouts: Sequence[Sharded | None]) -> None:
        inputs = [self.shard(x, layout) if layout else x for x, layout in zip(node.inputs, layouts, strict=True)]
        y = node.output
        if node.op is STORE:
            self.add(STORE, inputs, layouts[0], **node.attrs)
        elif node.op is ALL_FINITE:
            self.nodes += self.graph.checked_by_all(tuple(inputs), y)
        else:
            reduction, attrs = ("max", {}) if node.op is MAX_ABS else (node.op.name, {"axes": (0,)})
            own = self.add(node.op, inputs, Partial(reduction), **attrs)
            total = self.add(ALL_REDUCE, [own], None, reduction=reduction)
            self.nodes.append(reshaping(total, y))

    def shard(self, x: Tensor, layout: Sharded) -> Tensor:
        """`x`, flattened and sharded in this layout."""
        if x.size == 1:
            return x if x.ndim < 2 else self.add(RESHAPE, [x], None, shape=())
        if (id(x), layout) not in self.known:
            self.known[id(x), layout] = self.compute(x, layout)
        return self.known[id(x), layout]

    def compute(self, x: Tensor, layout: Sharded) -> Tensor:
        node, slot, flat = self.makers.get(x), self.graph.sources.get(x), (x.size,)
        if slot and slot.kind == "state" and self.graph.sharded_state.get(slot.number, layout) == layout:
            own = Tensor(flat, x.dtype)
            self.graph.sources[own], self.graph.layouts[own] = slot, layout
            return own
        if node and node.op is RESHAPE:
            return self.shard(node.inputs[0], layout)
        if node and _is_pointwise(node):
            attrs = {"shape": flat} if node.op is BROADCAST else node.attrs
            return self.add(node.op, [self.shard(y, layout) for y in node.inputs], layout, **attrs)
        if self.graph.sharded_state and x not in self.shards:  # something else needs the whole of it
            node = None
        if node and _is_sum(node):
            partial = self.add(RESHAPE, [unwidened(node, self.makers)], Partial(), shape=flat)
            return self.add(ALL_REDUCE, [partial], layout, dtype=x.dtype, **node.attrs)
        if node and node.op is MATMUL and x.ndim == 2 and all(part.start % x.shape[1] == 0 for part in layout.parts):
            return self.add(RESHAPE, [self.own_rows(node, layout)], layout, shape=flat)
        if node and node.op is SCATTER_ADD and (rows := by_rows(layout, x)):
            return self.add(RESHAPE, [scatter_into_own_rows(node, rows, self.add)], layout, shape=flat)
        view = self.add(SHARD, [self.add(RESHAPE, [x], None, shape=flat)], layout)
        # A copy lets the whole tensor go at once, and not only after the update.
        return self.add(CAST, [view], layout, dtype=x.dtype, alone=True) if self.graph.sharded_state else view

    def own_rows(self, product: Node, layout: Sharded) -> Tensor:
        (a, b), y = product.inputs, product.output
        rows = tuple(range(part.start // y.shape[1], part.stop // y.shape[1]) for part in layout.parts)
        own = self.add(SHARD, [a], Sharded(int(product.attrs["flip"][0]), rows))
        return self.add(MATMUL, [own, b], Sharded(0, rows), **product.attrs)
