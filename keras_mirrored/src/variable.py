"""Keras's variables, stored as ours are."""

from typing import Any

from keras.src.backend.common import KerasVariable, global_state

from keras_mirrored.src.initial_values import Initializer
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import variables
from mirrored.devices.device import placement_in_force
from mirrored.graph.tensor import Shape, Tensor
from mirrored.graph.trace import current_trace
from mirrored.runtime.loading import assigner


class Variable(KerasVariable, variables.Variable):
    """A Keras variable with our storage. Keras's base gives names, scopes and operators; ours works with the tape."""

    __hash__ = object.__hash__

    @property
    def autocast(self) -> bool:  # type: ignore[override]
        return self._autocast

    @property
    def _value(self) -> Tensor | None:
        """The value, or None while Keras defers the initializer."""
        return self._stored.value if "_stored" in vars(self) else None

    @_value.setter
    def _value(self, nothing: None) -> None:
        self.__dict__.pop("_stored", None)

    def _initialize(self, value: Any, shape: Shape | None = None) -> None:
        # Keras gives metrics' state this aggregation. It may hold NaN, which in a weight would fail the step.
        kind = variables.NonRevertibleVariable if self.aggregation == "sum" else variables.Variable
        self._stored = kind(value, shape, dtype=self._dtype, name=self.path)
        self.storage = self._stored.storage

    def _initialize_with_initializer(self, initializer: Any) -> None:
        self._initialize(Initializer(initializer), self._shape)

    def _direct_assign(self, value: Tensor) -> None:
        if self.name.startswith("moving_") and global_state.get_global_attribute("current_call_ctx"):
            value = variables.finite_statistic(self._stored, value)  # BatchNormalization's call, and not a user's
        self._stored.assign(value)
        # Keras loads a file by assigning to each variable in turn, so the host must not keep them all.
        if current_trace() is None and value.ndim > 1:
            assigner([self.storage], placement_in_force())(self.storage, self.storage.get(), ())

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Tensor:
        return convert_to_tensor(value, dtype)

    def __tensor__(self) -> Tensor:
        return self.value
