"""A model's compiled steps on one set of devices."""

import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from mirrored import tree
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.devices.device import Placement
from mirrored.graph.handover import in_tail
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import active_trace
from mirrored.runtime.function import Function
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage
from mirrored.training.assumptions import Assumptions
from mirrored.training.checks.finite_state import require_finite
from mirrored.training.checks.nan_check import NanCheck, has_finite_loss, losses_in
from mirrored.training.checks.replay import first_cause
from mirrored.training.checks.sizes import check_sizes
from mirrored.training.data import text
from mirrored.training.data.arrays import Data, with_nones
from mirrored.training.eager_steps import EagerStep
from mirrored.training.steps import Trainable
from mirrored.variables import recording_assignments


class StepFunction(Function):
    """A model's "train", "test" or "predict" step, with the checks that every such step gets."""

    def __init__(
        self, model: Trainable, mode: str, placement: Placement, workspace: Workspace, assumptions: Assumptions
    ) -> None:
        nan_check = self.nan_check = NanCheck()

        def step(data: Any) -> Any:
            with assumptions.recording():
                return getattr(model, f"{mode}_step")(with_nones(data))

        def body(data: Any) -> Any:
            with recording_assignments() as assigned:
                returned = step(text.unpack(data))
            check_sizes(active_trace(), tree.flatten(data))
            in_tail("checks", [] if mode == "predict" else [has_finite_loss(returned)], partial(add_checks, assigned))
            return returned

        def add_checks(assigned: set[Storage], finite: Tensor | None = None) -> None:
            is_sound = None if finite is None else nan_check.add_to(active_trace(), finite, mode == "train")
            require_finite(active_trace(), assigned, is_sound)

        super().__init__(body, placement, workspace)
        self.host_stage = text.HostStage(step)
        self._user_step, self._eager_body = step, body if model.run_eagerly else None

    def step_for(self, specs: Any) -> Step:
        if self._eager_body is None:
            return super().step_for(specs)
        self.latest_specs = specs
        return EagerStep(self, self._eager_body, specs)

    def cause_of_nan(self, data: Any) -> str:
        """A sentence that names the operation which makes a NaN or infinity on this batch, or "" if none is found."""
        inputs = tree.map_structure(lambda array: Tensor(array.shape, array.dtype.name, array), data)
        return first_cause(lambda: losses_in(self._user_step(text.unpack(inputs))))


class ModelPrograms:
    """A model's train, test and predict steps on one placement. They never overlap, so they share a workspace."""

    def __init__(self, model: Trainable, placement: Placement) -> None:
        self.placement = placement
        self.workspace = Workspace(backend_for(placement.devices, placement.group))
        self.model: Any = weakref.proxy(model)  # with no cycle, deleting the model frees its memory at once
        self._functions: dict[str, tuple[Hashable, StepFunction]] = {}
        self._assumptions = Assumptions()

    def function(self, mode: str) -> StepFunction:
        """The step for "train", "test" or "predict". It is replaced when anything that its trace depends on changes."""
        known, state = self._functions.get(mode), self._state()
        if known is None or known[0] != state:
            function = StepFunction(self.model, mode, self.placement, self.workspace, self._assumptions)
            known = self._functions[mode] = state, function
        return known[1]

    def preparer(self, mode: str) -> Callable[..., Data]:
        """`HostStage.prepare` for this mode, which costs nothing where no layer runs on the host."""
        always, stage = text.hashes_numbers(self.model), cache(lambda: self.function(mode).host_stage)
        return lambda data, *batch_size: stage().prepare(data, *batch_size) if always or text.has_text(data) else data

    def training_specs(self) -> Any:
        """The shapes and dtypes of the last batch that was trained on, if there was one."""
        return self._functions["train"][1].latest_specs if "train" in self._functions else None

    def _state(self) -> Hashable:
        model = self.model
        layers = model._flatten_layers()
        weights = tuple((id(weight), weight.trainable) for layer in layers for weight in layer._own_weights())
        return model._compile_token, model.run_eagerly, tuple(map(id, layers)), weights, self._assumptions.version()

    def assumptions_version(self) -> int:
        """A number that goes up when a Python value changes that a step was traced with."""
        return self._assumptions.version()

    def clear_faults(self) -> None:
        for _, function in self._functions.values():
            function.faults.clear()
