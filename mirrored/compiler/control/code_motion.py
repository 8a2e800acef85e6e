"""Loop-invariant code motion, and its counterparts for scans.

What is the same in every iteration is done once, before the loop. In a scan, a matmul that does not need the carries is
done before it, for all the steps at once, and one that the carries do not need is done after it. So is a sum of matmuls
over the steps, which is what a weight's gradient is.
"""

from collections import Counter
from collections.abc import Sequence

from mirrored.compiler.control.pruning import pruned
from mirrored.compiler.control.vectorizing import for_all_steps, summed_over_steps, sums_over_rows
from mirrored.graph.control.scan import SCAN, in_groups
from mirrored.graph.control.while_loop import WHILE
from mirrored.graph.elementwise import ADD, BROADCAST, CAST
from mirrored.graph.matmul import MATMUL
from mirrored.graph.reductions import SUM
from mirrored.graph.shapes import PAD, RESHAPE, concatenate, is_barrier, reshape
from mirrored.graph.subgraph import Subgraph, copy_nodes, free_tensors, has_effects
from mirrored.graph.tensor import Node, Tensor
from mirrored.graph.trace import ScratchTrace, active_trace, emit, tracing

# A loop may be there to save memory. So a new stack is small, or not much larger than one that it has already.
_SMALL_STACK_ELEMENTS = 1 << 22
_MOST_GROWTH = 8


def move_out_of_loop(node: Node, makers: dict[Tensor, Node]) -> Sequence[Tensor] | None:
    """The loop's results, from a lighter loop and nodes around it. Whatever turns out unused is left to be pruned."""
    if node.op is SCAN:
        return _ScanRewriter(node, makers).run()
    if node.op is not WHILE:
        return None
    body, carries = node.attrs["bodies"][0], node.attrs["carries"]
    fixed = dict(zip(body.inputs[carries:], node.inputs[carries:], strict=True))
    nodes = _without_invariants(body.nodes, fixed)
    body = Subgraph([*body.inputs[:carries], *fixed], nodes, body.results)
    operands = [*node.inputs[:carries], *fixed.values()]
    return active_trace().record(WHILE, operands, **node.attrs | {"bodies": (body,)}).outputs


def _without_invariants(nodes: Sequence[Node], fixed: dict[Tensor, Tensor]) -> list[Node]:
    """Hoist the nodes that read only `fixed` tensors, and add their results to `fixed`. Returns the other nodes."""
    left = []
    for node in nodes:
        # A broadcast is cheaper to repeat in the kernel that uses it than to read from memory.
        expands = node.op.is_elementwise and node.output.size > max(x.size for x in node.inputs)
        if not expands and not has_effects(node) and all(x.data is not None or x in fixed for x in node.inputs):
            copy_nodes([node], fixed)
        else:
            left.append(node)
    return left


class _ScanRewriter:
    """Hoists work out of one scan, and sinks work below it."""

    def __init__(self, node: Node, outer_makers: dict[Tensor, Node]) -> None:
        self.node, self.outer_makers, self.body = node, outer_makers, node.attrs["bodies"][0]
        self.carries, self.length = node.attrs["carries"], node.attrs["length"]
        pairs = list(zip(self.body.inputs, node.inputs, strict=True))
        _, sequences, fixed = in_groups(pairs, self.carries, node.attrs["sequences"])
        # For tensors of the body: their value outside, or the stack of their values in all the steps.
        self.fixed: dict[Tensor, Tensor] = dict(fixed)
        self.stacks: dict[Tensor, Tensor] = dict(sequences)
        self.ys: dict[Tensor, Tensor] = {}  # those stacks that the new scan has to make
        largest = max((x.size for x in (*self.stacks.values(), *node.outputs[self.carries :])), default=0)
        self.most_elements = max(_SMALL_STACK_ELEMENTS, _MOST_GROWTH * largest)
        self.makers = {y: each for each in self.body.nodes for y in each.outputs}
        self.uses = Counter([*(x for each in self.body.nodes for x in each.inputs), *self.body.results])
        self.recomputes = any(map(is_barrier, self.body.nodes))  # then the user has asked to stack as little as may be
        self.sinking: set[Tensor] = set()

    def run(self) -> list[Tensor]:
        nodes = [each for each in _without_invariants(self.body.nodes, self.fixed) if not self._hoist(each)]
        before, after = dict(self.stacks), ScratchTrace()
        with tracing(after):
            totals = self._sink_sums()
            carried = [n for n in range(self.carries) if n not in totals]
            self._find_sinking(nodes, [self.body.results[n] for n in carried])
            stacked = list(map(self._stack_of, self.body.results[self.carries :]))
        last = dict(zip(carried, self._record_scan(nodes, carried, before), strict=False)) | totals
        active_trace().nodes += after.nodes
        return [*(last[n] for n in range(self.carries)), *stacked]

    def _record_scan(self, nodes: list[Node], carried: list[int], stacks: dict[Tensor, Tensor]) -> list[Tensor]:
        """Record the remaining scan. This returns its last carries, and defines the stacks in `ys`."""
        starts, results = [self.body.inputs[n] for n in carried], [*(self.body.results[n] for n in carried), *self.ys]
        nodes = pruned(nodes, results)
        free = free_tensors(nodes, results, starts)
        xs, fixed = ({x: outer[x] for x in free if x in outer} for outer in (stacks, self.fixed))
        body = Subgraph([*starts, *xs, *fixed], nodes, results)
        attrs = self.node.attrs | {"bodies": (body,), "carries": len(carried), "sequences": len(xs)}
        operands = (*(self.node.inputs[n] for n in carried), *xs.values(), *fixed.values())
        last = [Tensor(x.shape, x.dtype) for x in starts]
        if results:
            active_trace().nodes.append(Node(SCAN, operands, (*last, *self.ys.values()), attrs))
        return last

    def _hoist(self, node: Node) -> bool:
        """Compute the node for all steps before the loop, if it needs no carry. Returns whether the body drops it."""
        changing = self._changing_operands(node)
        return (
            bool(changing) and all(x in self.stacks for x in changing) and self._vectorize(node) and node.op is MATMUL
        )

    def _changing_operands(self, node: Node) -> list[Tensor]:
        return [x for x in node.inputs if x.data is None and x not in self.fixed]

    def _vectorize(self, node: Node) -> bool:
        """Add the node's result to `stacks`, if that is possible. Its changing operands are there already."""
        changing = set(self._changing_operands(node))
        operands = [self.stacks[x] if x in changing else self.fixed.get(x, x) for x in node.inputs]
        stack = for_all_steps(node, operands, [x in changing for x in node.inputs]) if self._fits(node.output) else None
        if stack is not None:
            self.stacks[node.output] = stack
        return stack is not None

    def _fits(self, x: Tensor) -> bool:
        """Whether stacking `x` over all the steps takes little enough memory."""
        return x in self.stacks or (not self.recomputes and self.length * x.size <= self.most_elements)

    def _find_sinking(self, nodes: list[Node], carries: list[Tensor]) -> None:
        """Mark what can move below the loop: matmuls with a fixed matrix that no carry needs, and their users."""
        needed = {y for node in pruned(nodes, carries) for y in node.outputs}
        for node in nodes:
            is_product = node.op is MATMUL and node.inputs[1] in self.fixed
            if node.output not in needed and (is_product or not self.sinking.isdisjoint(node.inputs)):
                self.sinking.add(node.output)

    def _stack_of(self, x: Tensor) -> Tensor:
        """The values of `x` in all the steps: computed outside the loop if that is better, or else stacked by it."""
        if x not in self.stacks and x in self.sinking and all(map(self._fits, self.makers[x].inputs)):
            for operand in self._changing_operands(self.makers[x]):
                self._stack_of(operand)
            self._vectorize(self.makers[x])
        if x not in self.stacks and (history := self._history(x)) is not None:
            self.stacks[x] = history
        if x not in self.stacks:
            self.stacks[x] = self.ys[x] = Tensor((self.length, *x.shape), x.dtype)
        return self.stacks[x]

    def _history(self, x: Tensor) -> Tensor | None:
        """A carry's value before each step, made by shifting the stack of its values after each, if there is one."""
        n = next((n for n in range(self.carries) if self.body.inputs[n] is x), None)
        if n is None or self.body.results[n] not in self.ys:
            return None
        first, later = reshape(self.node.inputs[n], (1, *x.shape)), self.ys[self.body.results[n]]
        return concatenate([later[1:], first] if self.node.attrs["reverse"] else [first, later[:-1]], 0)

    def _sink_sums(self) -> dict[int, Tensor]:
        """Replace carries that only accumulate by sums after the loop. Returns their last values, by position."""
        totals: dict[int, Tensor] = {}
        for n in [*range(self.carries)] * 2:  # a bias's gradient needs the stack that its kernel's asks for
            term = self._term_added_to(n)
            if n not in totals and term is not None and (total := self._summed(term)) is not None:
                init = self.node.inputs[n]
                totals[n] = total if self._is_zero(init) else init + total
        return totals

    def _term_added_to(self, carry: int) -> Tensor | None:
        start, end = self.body.inputs[carry], self.body.results[carry]
        node = self.makers.get(end)
        if not node or node.op is not ADD or node.inputs[0] is not start or self.uses[start] + self.uses[end] > 2:
            return None
        return node.inputs[1] if node.inputs[1].shape == start.shape else None

    def _is_zero(self, x: Tensor) -> bool:
        maker = self.outer_makers.get(x)
        source = maker.inputs[0] if maker and maker.op is BROADCAST else x
        return source.data is not None and not source.data.any()

    def _summed(self, x: Tensor) -> Tensor | None:
        """The sum of `x` over the steps, if that can be done with no work on it in each step."""
        node = self.makers.get(x)
        if node is None:
            return None
        if sums_over_rows(node) and all(map(self._fits, node.inputs)):
            return summed_over_steps(node, list(map(self._stack_of, node.inputs)))
        if node.op is SUM and self._is_stacked(node.inputs[0]):
            axes = (0, *(axis + 1 for axis in node.attrs["axes"]))
            return reshape(emit(SUM, [self.stacks[node.inputs[0]]], axes=axes), x.shape)
        parts = [part for y in node.inputs if (part := self._summed(y)) is not None] if _is_linear(node) else []
        return emit(node.op, parts, **node.attrs) if parts and len(parts) == len(node.inputs) else None

    def _is_stacked(self, x: Tensor) -> bool:
        """Whether `x` is in `stacks`. A cast or reshape of a tensor that is there is added."""
        node = self.makers.get(x)
        if x in self.stacks or not node or node.op not in (CAST, RESHAPE) or x in self.fixed:
            return x in self.stacks
        return self._is_stacked(node.inputs[0]) and self._vectorize(node)


def _is_linear(node: Node) -> bool:
    """Whether a sum of its results is its result on the sums of its operands."""
    return node.op is ADD or node.op.is_view or (node.op is PAD and not node.attrs["value"])
