"""Finding the operation that made a NaN or an infinity, by running the step again in NumPy with every value kept."""

import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from mirrored.graph import dtypes
from mirrored.graph.autodiff import differentiate
from mirrored.graph.elementwise import WHERE
from mirrored.graph.primitive import Kind, Primitive, widen_array
from mirrored.graph.tensor import Array, Node, Tensor
from mirrored.layers.layer import Layer
from mirrored.losses.loss import Loss
from mirrored.optimizers.optimizer import Optimizer
from mirrored.runtime.eager import EagerTrace, running
from mirrored.training.assumptions import is_library_module
from mirrored.variables import recording_assignments

_MOST_BYTES, _MOST_SECONDS = 2 << 30, 20


class _Site(NamedTuple):
    """Where an operation was called."""

    op: str
    owner: str  # the innermost layer, loss or optimizer
    line: str  # the innermost line of the user's own code
    is_backward: bool = False  # if so, the other fields describe the forward operation

    def __str__(self) -> str:
        what = f"the gradient of `{self.op}`" if self.is_backward else f"`{self.op}`"
        return what + (self.owner and f" in {self.owner}") + (self.line and f", at {self.line}")


class _TooCostlyError(Exception):
    pass


@dataclass
class _Replay(EagerTrace):
    sites: dict[Node, _Site] = field(default_factory=dict)
    nbytes: int = 0
    deadline: float = field(default_factory=lambda: time.monotonic() + _MOST_SECONDS)

    def record(self, op: Primitive, inputs: Sequence[Tensor], **attrs: Any) -> Node:
        if op.kind not in (Kind.VIEW, Kind.ALIAS):
            self.nbytes += sum(Tensor(*spec).nbytes for spec in op.result_specs(inputs, attrs))
        if self.nbytes > _MOST_BYTES or time.monotonic() > self.deadline:
            raise _TooCostlyError
        node = super().record(op, inputs, **attrs)
        self.sites[node] = self._site(op, sys._getframe())
        return node

    def _site(self, op: Primitive, start: FrameType) -> _Site:
        owner = line = ""
        for frame, number in traceback.walk_stack(start):
            if frame.f_code is first_cause.__code__:
                break
            if frame.f_code is differentiate.__code__ and (forward := self.sites.get(frame.f_locals.get("node"))):  # type: ignore[arg-type]
                return forward._replace(is_backward=True)
            owner = owner or _describe(frame.f_locals.get("self"))
            if not line and not is_library_module(frame.f_globals.get("__name__", "")):
                line = f"{frame.f_code.co_filename}, line {number}"
        return _Site(op.name, owner, line)


def _describe(owner: Any) -> str:
    kinds: dict[Any, str] = {Layer: "layer", Loss: "loss", Optimizer: "optimizer"}
    return next((f"{kind} {owner.name!r}" for cls, kind in kinds.items() if isinstance(owner, cls)), "")


def first_cause(step: Callable[[], Iterable[Any]]) -> str:
    """Replay `step()`, and say which operation made its losses or its assigned variables non-finite.

    No variable changes. The result is empty if no cause is found.
    """
    trace = _Replay()
    try:
        with running(trace), recording_assignments() as assigned, warnings.catch_warnings(action="ignore"):
            results = [loss for loss in step() if isinstance(loss, Tensor)]
            results += [value for storage, value in trace.assigned().items() if storage in assigned]
            non_finite = {x for x in results if _not_finite(x).any()}
            first = next((y for node in trace.nodes for y in node.outputs if y in non_finite), None)
            return "" if first is None else _sentence(trace, first)
    except _TooCostlyError:
        return "The step is too large to replay in NumPy. With a smaller batch, this error names the operation."
    except Exception:  # it must not hide the fault that is being explained
        return ""


def _sentence(trace: _Replay, x: Tensor) -> str:
    assert x.node
    node, source = x.node, _non_finite_operand(x.node)
    while source is not None and source.node:
        x, node, source = source, source.node, _non_finite_operand(source.node)
    kind = "NaN" if np.isnan(widen_array(x.numpy())).any() else "infinity"
    if source is None:
        return f"The first {kind} is made by {trace.sites[node]}."
    is_variable = any(values[0] is source for values in trace.versions.values())
    holder = "a variable" if is_variable else "an argument or a constant"
    return f"It comes from {holder} of shape {source.shape} that is not finite, through {trace.sites[node]}."


def _non_finite_operand(node: Node) -> Tensor | None:
    """An operand that is non-finite at the same positions as the result, so a NaN masked by `where` is not blamed."""
    masks = list(map(_not_finite, node.inputs))
    if node.op is WHERE:
        masks[1:] = masks[1] & node.inputs[0].numpy(), masks[2] & ~node.inputs[0].numpy()
    if node.op.is_elementwise:
        masks = [mask & _not_finite(node.output) for mask in masks]
    return next((x for x, mask in zip(node.inputs, masks, strict=True) if mask.any()), None)


def _not_finite(x: Tensor) -> Array:
    return ~np.isfinite(widen_array(x.numpy())) if dtypes.is_float(x.dtype) else np.zeros(x.shape, bool)
