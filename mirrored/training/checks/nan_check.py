"""Noticing on the device that a step's loss is NaN or infinite, and in which step."""

from typing import Any

import numpy as np

from mirrored.graph.elementwise import cast, where
from mirrored.graph.operators import Operators
from mirrored.graph.reductions import ALL_FINITE, reduce
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.graph.trace import Trace
from mirrored.runtime.storage import Storage


class NanCheck:
    """Counts steps on the device, and records the first with a non-finite loss. A failed step is not counted."""

    def __init__(self) -> None:
        self._steps, self._first = Storage(np.array(0, np.int32)), Storage(np.array(-1, np.int32))
        self._is_noting = False

    def reset(self) -> None:
        self._steps.set(np.array(0, np.int32))
        self._first.set(np.array(-1, np.int32))

    def steps(self) -> int:
        return int(self._steps.get())

    def first_noted(self) -> int:
        """The first step whose loss was not finite but did not fail the step, or -1."""
        return int(self._first.get()) if self._is_noting else -1

    def add_to(self, trace: Trace, finite: Tensor, trains: bool) -> Tensor | None:
        """Add the counting to a trace. Returns `finite` if a non-finite loss must fail the step, and otherwise None.

        It need not in evaluation, or under loss scaling, where the optimizer skips such steps itself.
        """
        steps = trace.read(self._steps)
        trace.write(self._steps, steps + 1, revocable=False)
        if trains and not any(node.op is ALL_FINITE for node in trace.nodes):
            return finite
        first, self._is_noting = trace.read(self._first), True
        trace.write(self._first, where((first < 0) & ~finite, steps, first), revocable=False)
        return None


def losses_in(logs: Any) -> list[Any]:
    """The log "loss", or else all that have the word in their names."""
    names = [name for name in logs if "loss" in str(name)] if isinstance(logs, dict) else []
    return [logs[name] for name in (["loss"] if "loss" in names else names)]


def has_finite_loss(logs: Any) -> Tensor:
    finite = as_tensor(True)
    for x in (as_tensor(value) for value in losses_in(logs) if isinstance(value, Operators)):
        finite &= abs(reduce("sum", cast(x, "float64" if x.dtype == "float64" else "float32"))) < np.inf
    return finite
