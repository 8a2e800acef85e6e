"""Keeping NaN and infinity out of the updates that Keras's optimizers make outside a step."""

from typing import Any

from keras.src.backend.common.name_scope import name_scope
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.optimizers.optimizer import BackendOptimizer

from mirrored.optimizers.eager_update import eager_update, is_outside_step


def check_eager_updates() -> None:
    """Keras asks an outside back end for no optimizer, so fill in the empty base class that it uses in its place."""
    BackendOptimizer.apply = apply


def apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Update the variables with these gradients, unless that would make one NaN or infinite."""
    if not is_outside_step() or in_stateless_scope() or not len(grads):
        BaseOptimizer.apply(self, grads, trainable_variables)
        return
    weights = None if trainable_variables is None else list(trainable_variables)
    if weights and not self.built:  # first, so that a refused update does not undo what `build` assigns
        with name_scope(self.name, caller=self):
            self.build(weights)
        self.built = True
    with eager_update(self.name):
        BaseOptimizer.apply(self, grads, weights)
