"""The update rules of Keras before 2.11, where they differ from today's. Only loading a file makes them."""

from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.optimizers import more_rules, rules
from mirrored.optimizers.optimizer import Optimizer, catalog
from mirrored.serialization import KERAS_2
from mirrored.variables import Variable


class _ClippingTwice(Optimizer):
    """Clips by both value and norm, as Keras 2 allowed. From Keras 2.4 on, the values were clipped first."""

    def __init__(self, clipvalue: float | None = None, clip_values_first: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.clipvalue, self.clip_values_first = clipvalue, clip_values_first

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.clip_values_first:
            return self._clip_norms(self._clip_values(gradients))
        return self._clip_values(self._clip_norms(gradients))


@catalog.add_variant(KERAS_2)
class SGD(_ClippingTwice, rules.SGD): ...


@catalog.add_variant(KERAS_2)
class Adam(_ClippingTwice, rules.Adam): ...


@catalog.add_variant(KERAS_2)
class Adamax(_ClippingTwice, more_rules.Adamax): ...


@catalog.add_variant(KERAS_2)
class Adadelta(_ClippingTwice, more_rules.Adadelta): ...


@catalog.add_variant(KERAS_2)
class RMSprop(_ClippingTwice, rules.RMSprop):
    """With no momentum, `epsilon` is added to the root and not under it."""

    def _root(self, spread: Tensor) -> Tensor:
        return super()._root(spread) if self.momentum else ops.sqrt(ops.maximum(spread, 0)) + self.epsilon


@catalog.add_variant(KERAS_2)
class Adagrad(_ClippingTwice, more_rules.Adagrad):
    """`epsilon` is added to the root and not under it."""

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        a = self._slots.get(variable, "accumulator").assign_add(gradient * gradient)
        variable.assign_sub(gradient * learning_rate / (ops.sqrt(a) + self.epsilon))


@catalog.add_variant(KERAS_2)
class Nadam(_ClippingTwice, more_rules.Nadam):
    """The momentum warms up far more slowly: at step t it is beta_1 * (1 - 0.96^(schedule_decay * t) / 2)."""

    def __init__(self, schedule_decay: float = 0.004, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.schedule_decay = schedule_decay

    def _momentum(self, t: Any) -> Any:
        return super()._momentum(t * self.schedule_decay)
