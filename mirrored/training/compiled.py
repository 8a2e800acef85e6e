"""A model's compiled steps on one set of devices."""

import weakref
from collections.abc import Hashable
from typing import Any

from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.devices.device import Device
from mirrored.distribute.function import Function
from mirrored.training.steps import Trainable


class Compiled:
    """Training, testing and predicting take turns, so they share one workspace."""

    def __init__(self, model: Trainable, devices: tuple[Device, ...]) -> None:
        self.devices = devices
        self.workspace = Workspace(backend_for(devices))
        self._model = weakref.proxy(model)  # with no cycle, deleting the model frees its memory at once
        self._functions: dict[str, tuple[Hashable, Function]] = {}

    def function(self, mode: str) -> Function:
        """For "train", "test" or "predict". It is traced anew after whatever changes what a trace would see."""
        model, known = self._model, self._functions.get(mode)
        if known is None or known[0] != self._state():

            def body(data: Any) -> Any:
                return getattr(model, f"{mode}_step")(_with_nones(data))

            known = self._functions[mode] = self._state(), Function(body, self.devices, self.workspace)
        return known[1]

    def _state(self) -> Hashable:
        model = self._model
        layers = tuple((id(layer), layer.trainable, layer.dtype_policy) for layer in model._flatten_layers())
        frozen = tuple(id(weight) for weight in model.weights if not weight.trainable)
        return model._compile_token, id(model.optimizer), layers, frozen

    def clear_faults(self) -> None:
        for _, function in self._functions.values():
            function.faults.clear()


def _with_nones(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_nones(item) for key, item in data.items()}
    return type(data)(map(_with_nones, data)) or None if isinstance(data, list | tuple) else data
