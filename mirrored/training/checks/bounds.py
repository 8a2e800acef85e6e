"""Bounding the size of an optimizer's update from that of its gradients, before the update is computed.

Computing an update only to check it would read all the optimizer's state twice. But most update rules consist of sums,
squares and safe quotients, so they stay finite if the same formula is finite on one number: the largest magnitude of
any gradient. Any other intermediate value is measured directly, as the gradients are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from mirrored.graph.custom import STOP_GRADIENT
from mirrored.graph.elementwise import ADD, DIVIDE, MULTIPLY, NEGATIVE, SUBTRACT, apply
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.reductions import max_abs
from mirrored.graph.shapes import reshape
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import Trace

_ABS, _MAXIMUM, _SIGN, _SQRT = (PRIMITIVES[name] for name in ("abs", "maximum", "sign", "sqrt"))
_LEAST_DIVISOR = 1e-16  # a smaller one would make the bound far larger than the update

_Rule = Callable[..., Tensor]


def unaliased(x: Tensor) -> Tensor:
    while x.node and x.node.op is STOP_GRADIENT:
        x = x.node.inputs[0]
    return x


def _operands(x: Tensor) -> list[Tensor]:
    return list(map(unaliased, x.node.inputs)) if x.node else []


class Bounds:
    """Upper bounds on the magnitudes of updates. `updates` maps each float32 variable's old value to its new ones.

    An old value counts as 1, because the bound is on what a step adds to it.
    """

    def __init__(self, trace: Trace, updates: Mapping[Tensor, Sequence[Tensor]]) -> None:
        self._updates = updates
        self._positions = {y: position for position, node in enumerate(trace.nodes) for y in node.outputs}
        self._from_state = set(updates)
        for node in trace.nodes:
            if (node.op.is_elementwise or node.op is STOP_GRADIENT) and not self._from_state.isdisjoint(node.inputs):
                self._from_state.update(node.outputs)

    def follows(self, x: Tensor) -> bool:
        """Whether the bound of `x` follows from those of its operands."""
        return self._rule(x) is not None

    def of(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Trace a scalar bound for each of the values. It is NaN or infinite if the value may be."""
        rules = self._rules(values)
        measured = [x for x, rule in rules.items() if rule is None and x.size > 1 and x not in self._updates]
        bounds = dict.fromkeys(measured, max_abs(measured)) | dict.fromkeys(self._updates, constant(1.0))
        bounds |= {x: abs(reshape(x, ())) for x in rules if x.size == 1}
        for x in sorted((x for x in rules if x not in bounds), key=self._positions.__getitem__):
            if rule := rules[x]:
                bounds[x] = rule(*(bounds[operand] for operand in _operands(x)))
        return [bounds[x] for x in values]

    def _rules(self, values: Iterable[Tensor]) -> dict[Tensor, _Rule | None]:
        rules, pending = {}, list(values)
        while pending:
            if (x := pending.pop()) not in rules:
                rules[x] = self._rule(x)
                pending += _operands(x) if rules[x] else ()
        return rules

    def _rule(self, x: Tensor) -> _Rule | None:
        """How the bound of `x` follows from those of its operands, if it does."""
        if x.node is None or x.size == 1:
            return None
        op, operands = x.node.op, _operands(x)
        if op in (ADD, SUBTRACT):  # a sum of gradients is measured whole, as replicas exchange it
            return partial(apply, "add") if x in self._from_state else None
        if op in (NEGATIVE, _ABS):
            return lambda a: a
        if op is _SIGN:
            return lambda a: a * 0 + 1
        if op is MULTIPLY and (operands[0] is operands[1] or any(operand.size == 1 for operand in operands)):
            return partial(apply, "multiply")
        if op is DIVIDE and operands[1].size == 1:
            return partial(apply, "divide")
        if op is DIVIDE and (least := self._least(operands[1])) >= _LEAST_DIVISOR:
            return lambda a, b: a / least + b * 0
        if op in (_SQRT, _MAXIMUM) and all(self._least(operand) >= 0 for operand in operands):
            return partial(apply, op.name)
        return None

    def _least(self, x: Tensor, assumed: frozenset[Tensor] = frozenset()) -> float:
        """A lower bound on `x`. The old values in `assumed` are taken not to be negative."""
        terms = _linear_terms(x).items()
        return sum(factor * self._least_term(y, assumed) if factor > 0 else -math.inf for y, factor in terms if factor)

    def _least_term(self, x: Tensor | None, assumed: frozenset[Tensor]) -> float:
        if x is None:
            return 1
        if x in self._updates:  # it starts at zero or above, and stays there if every update keeps it so
            stays = x in assumed or all(self._least(new, assumed | {x}) >= 0 for new in self._updates[x])
            return 0 if stays else -math.inf
        op, operands = x.node and x.node.op, _operands(x)
        if op is _ABS or (op is MULTIPLY and operands[0] is operands[1]):
            return 0
        if op is _SQRT:
            return math.sqrt(max(self._least(operands[0], assumed), 0))
        return max(self._least(operand, assumed) for operand in operands) if op is _MAXIMUM else -math.inf


def _linear_terms(x: Tensor) -> Mapping[Tensor | None, float]:
    """`x` as a sum of tensors with constant factors. None stands for the number 1."""
    terms: dict[Tensor | None, float] = defaultdict(float)
    pending = [(x, 1.0)]
    while pending:
        x, factor = pending.pop()
        node = (x := unaliased(x)).node
        known = [y.size == 1 and y.data is not None for y in node.inputs] if node else []
        if x.size == 1 and x.data is not None:
            terms[None] += factor * x.item()
        elif node and node.op in (ADD, SUBTRACT):
            pending += [(node.inputs[0], factor), (node.inputs[1], factor if node.op is ADD else -factor)]
        elif node and node.op is MULTIPLY and any(known):
            pending.append((node.inputs[known[0]], factor * node.inputs[not known[0]].item()))
        else:
            terms[x] += factor
    return terms
