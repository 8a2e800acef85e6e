"""Running Keras's initializers lazily for large variables, so that the host never holds a whole new model."""

import copy
from typing import Any

from keras_mirrored.src.random import RecipeSeed
from keras_mirrored.src.tensors import convert_to_tensor
from mirrored.graph.tensor import Shape, Tensor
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
        if type(given) is initializers.Constant and isinstance(given.value, int | float):
            return Filled(given.value)
        is_built_in = type(given).__module__ == initializers.RandomNormal.__module__
        if not is_built_in or isinstance(given, initializers.Orthogonal) or not isinstance(given.seed, int):
            return None
        asking = copy.copy(given)
        asking.seed = RecipeSeed(given.seed)
        return drawn if isinstance(drawn := asking(shape, dtype="float32"), Recipe) else None
