"""A function's programs for one choice of its constant arguments."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.backends.base import Workspace
from mirrored.devices.device import Placement, placement_in_force
from mirrored.distribute import unscoped
from mirrored.graph.handover import in_tail
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.graph.trace import active_trace
from mirrored.layers.ids import largest_id
from mirrored.layers.layer import Layer
from mirrored.runtime.function import Function
from mirrored.runtime.step import Step
from mirrored.training.assumptions import Assumptions, reachable, used_by
from mirrored.training.checks.finite_state import require_finite
from mirrored.training.checks.sizes import check_sizes
from mirrored.training.functions.arguments import CallArguments, FloatPolicy
from mirrored.training.steps import Trainable
from mirrored.variables import recording_assignments


class Variant:
    """The programs for one set of constant arguments, to which it holds no strong references.

    Its steps return `(results, masks)`, with a mask or None for each tensor.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._assumptions, self._version = Assumptions(), -1
        self._models: list[weakref.ref[Trainable]] = []
        self._functions: dict[Placement, Function] = {}
        self.floats = FloatPolicy()
        self.watchers: list[weakref.ref[Any]] = []  # of the objects among its arguments

    def refresh(self, arguments: CallArguments) -> bool:
        """Drop the programs if a Python value that they depend on has changed. Tells whether any were dropped."""
        version, had_any = self._assumptions.version(self._roots(arguments)), bool(self._functions)
        if version == self._version and had_any:
            return False
        self._version, self._functions = version, {}
        layers = reachable([self._body, arguments.constants], Layer)
        dtype = "float64" if any(layer.compute_dtype == "float64" for layer in layers) else "float32"
        self.floats = FloatPolicy(dtype, max(map(largest_id, layers), default=0))
        self._models = [weakref.ref(layer) for layer in layers if isinstance(layer, Trainable)]
        return had_any

    def _roots(self, arguments: CallArguments) -> list[Any]:
        """The values whose contents a trace may have turned into constants."""
        return [self._body, *(used_by(self._body, name, value) for name, value in arguments.objects.items())]

    def placement(self, latest: Placement | None) -> Placement:
        """Where to run: in the innermost scope, or else where one of its models runs, or else on `latest`."""
        models = [model for reference in self._models if (model := reference()) is not None]
        remembered = next((model._placement for model in models if model._placement), None)
        placement = placement_in_force() or remembered or latest or unscoped.placement()
        for model in models:
            if model._placement != placement:
                model._remember_use(placement)
        return placement

    def step_for(
        self, arguments: CallArguments, tensors: list[Tensor], placement: Placement, workspace: Workspace
    ) -> tuple[Function, Step]:
        body = partial(self._trace, arguments)
        if (function := self._functions.get(placement)) is None:
            whole = frozenset(number for number, given in enumerate(arguments.inputs) if given.is_whole)
            function = Function(body, placement, workspace, whole)
        with function.using(body):
            step = function.step_for([Tensor(x.shape, x.dtype) for x in tensors])
        self._functions[placement] = function
        return function, step

    def _trace(self, arguments: CallArguments, inputs: list[Tensor]) -> Any:
        with self._assumptions.recording(lambda: self._roots(arguments)), recording_assignments() as assigned:
            results = tree.map_structure(_as_result, call(self._body, arguments.with_tensors(inputs)))
        check_sizes(active_trace(), [x for x, at in zip(inputs, arguments.inputs, strict=True) if not at.is_whole])
        in_tail("checks", [], lambda: require_finite(active_trace(), assigned))
        return results, [y.mask for y in tree.flatten(results) if isinstance(y, Tensor)]


def call(body: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    return body(*bound.args, **bound.kwargs)


def _as_result(leaf: Any) -> Any:
    if isinstance(leaf, Operators | np.ndarray):
        return as_tensor(leaf)
    held = tree.flatten(list(getattr(leaf, "__dict__", {}).values()))
    if inspect.isgenerator(leaf) or any(isinstance(x, Tensor) and x.origin is active_trace().token for x in held):
        raise TypeError(
            f"A compiled function returns tensors, alone or in lists, tuples, named tuples and dicts, but this one "
            f"returned a {type(leaf).__name__}."
        )
    return leaf
