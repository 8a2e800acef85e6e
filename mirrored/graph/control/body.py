"""Tracing a Python function as the body of a loop or a branch."""

from collections.abc import Callable, Sequence

import numpy as np

from mirrored.graph.subgraph import Subgraph, free_tensors
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import Cycle, VariableStorage, active_trace, tracing

NO_FAULT = constant(-np.inf, "float64")  # the value of a `require` that holds


class Body:
    """`function`, traced in a nested trace on placeholders that are like `arguments`.

    It may use the outer trace's tensors, read and assign variables, and check its data. A subgraph has no such effects,
    so whoever makes one passes them in and out: see `close` and `apply_effects`.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor] = ()) -> None:
        self.trace = active_trace().nested()
        self.arguments = [self.trace.placeholder(x.shape, x.dtype) for x in arguments]
        for placeholder, x in zip(self.arguments, arguments, strict=True):
            placeholder.mask = x.mask
        with tracing(self.trace):
            self.results = list(function(*self.arguments))
        self.written = list(self.trace.assigned())
        self.checks = [worst for worst, _ in self.trace.checks]

    def before(self, storages: Sequence[VariableStorage]) -> list[Tensor]:
        """The body's tensors for the variables' values when it starts."""
        return [self.trace.versions[storage][0] for storage in storages]

    def after(self, storages: Sequence[VariableStorage]) -> list[Tensor]:
        """The body's tensors for the variables' values when it ends."""
        return [self.trace.read(storage) for storage in storages]

    def captures(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> dict[VariableStorage | Tensor, Tensor]:
        """The variables and outer tensors that it uses besides `inputs`, each with the body's tensor for it."""
        storages: dict[Tensor, VariableStorage | Tensor] = {
            values[0]: storage for storage, values in self.trace.versions.items()
        }
        return {storages.get(x, x): x for x in free_tensors(self.trace.nodes, results, inputs)}

    def close(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Subgraph, list[Tensor]]:
        """The subgraph, with what it captures as further inputs, and the operands to pass for those."""
        captures = self.captures(inputs, results)
        return Subgraph([*inputs, *captures.values()], self.trace.nodes, results), list(map(operand_for, captures))


def operand_for(captured: VariableStorage | Tensor) -> Tensor:
    """The value, in the active trace, of a variable or tensor that a body has captured."""
    return captured if isinstance(captured, Tensor) else active_trace().read(captured)


def apply_effects(bodies: Sequence[Body], values: dict[VariableStorage, Tensor], checks: Sequence[Tensor]) -> None:
    """In the active trace, make the assignments and checks that came out of a node with these bodies."""
    trace = active_trace()
    for storage, value in values.items():
        trace.write(storage, value, revocable=any(storage in body.trace.uncommitted for body in bodies))
    trace.checks += zip(checks, (message for body in bodies for _, message in body.trace.checks), strict=True)
    # An optimizer in a body may run any number of times, so its counter no longer tells in which steps it updates.
    trace.cycles += [Cycle(cycle.counter, 1, constant(False)) for body in bodies for cycle in body.trace.cycles]
