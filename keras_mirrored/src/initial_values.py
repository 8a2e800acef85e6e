"""Running Keras's initializers lazily for large variables, so that the host never holds a whole new model."""

import copy
from typing import Any

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored.graph.tensor import Array, Shape, Tensor
from mirrored.graph.trace import tracing
from mirrored.runtime.initial_values import Filled, Recipe


class Initializer:
    """Adapts a Keras initializer to the interface that our variables expect."""

    def __init__(self, initializer: Any) -> None:
        self._initializer = initializer

    def __call__(self, shape: Shape, dtype: str) -> Tensor:
        return convert_to_tensor(self._initializer(shape, dtype=dtype), dtype)

    def _recipe_for_later(self, shape: Shape) -> Recipe | None:
        """A recipe to run later, or None if a later call might differ or raise, as a user's subclass might."""
        from keras.src import initializers  # here, because that module imports the back end

        given, fills = self._initializer, {initializers.Zeros: 0, initializers.Ones: 1}
        if type(given) in fills:
            return Filled(fills[type(given)])
        is_built_in = type(given).__module__ == initializers.RandomNormal.__module__
        can_wait = is_built_in and isinstance(given.seed, int) and not isinstance(given, initializers.Orthogonal)
        return _Drawn(copy.copy(given)) if can_wait else None


class _Drawn(Recipe):
    """A deferred call of a seeded random initializer."""

    def __init__(self, initializer: Any) -> None:
        self._initializer = initializer

    def array(self, shape: Shape, dtype: str) -> Array:
        with tracing(None):
            values = Initializer(self._initializer)(shape, dtype).data
        assert values is not None
        return values

    def __repr__(self) -> str:
        return f"{type(self._initializer).__name__}({vars(self._initializer)})"
