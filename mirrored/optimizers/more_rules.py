"""The rarer update rules. After their own arguments, they take those of `Optimizer`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mirrored import initializers, ops
from mirrored.graph.tensor import Array, Tensor
from mirrored.optimizers.optimizer import Optimizer, catalog
from mirrored.optimizers.rules import fraction
from mirrored.variables import Variable


@catalog.add("adagrad")
class Adagrad(Optimizer):
    """w -= rate * g / sqrt(a + epsilon), where a is `initial_accumulator_value` plus every g² so far."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        if initial_accumulator_value < 0:
            raise ValueError(f"`initial_accumulator_value` cannot be negative, but got {initial_accumulator_value}.")
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon

    def build(self, variables: Iterable[Variable]) -> None:
        super().build(variables)
        start = initializers.Constant(self.initial_accumulator_value)
        self.add_optimizer_variables(self._indices, "accumulator", start)

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        a = self._slots.get(variable, "accumulator").assign_add(gradient * gradient)
        variable.assign_sub(gradient * learning_rate / ops.sqrt(a + self.epsilon))


@catalog.add("adadelta")
class Adadelta(Optimizer):
    """w -= rate * d, with d = g * sqrt(u + epsilon) / sqrt(v + epsilon). u and v are moving averages of d² and g²."""

    def __init__(
        self, learning_rate: Any = 0.001, rho: float = 0.95, epsilon: float = 1e-7, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.rho = fraction("rho", rho)
        self.epsilon = epsilon

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("accumulated_grad", "accumulated_delta_var")]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        v, u = self._slots.get(variable, "accumulated_grad"), self._slots.get(variable, "accumulated_delta_var")
        v.assign(v * self.rho + gradient * gradient * (1 - self.rho))
        delta = gradient * ops.sqrt(u + self.epsilon) / ops.sqrt(v + self.epsilon)
        u.assign(u * self.rho + delta * delta * (1 - self.rho))
        variable.assign_sub(delta * learning_rate)


@catalog.add("adamax")
class Adamax(Optimizer):
    """w -= rate / (1 - beta_1^t) * m / (u + epsilon), with Adam's m, and u = max(beta_2 * u, |g|)."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.beta_1 = fraction("beta_1", beta_1)
        self.beta_2 = fraction("beta_2", beta_2)
        self.epsilon = epsilon

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "norm")]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        rate = learning_rate / (1 - self.beta_1 ** ops.cast(self.iterations + 1, variable.dtype))
        m, u = self._slots.get(variable, "momentum"), self._slots.get(variable, "norm")
        m.assign_add((gradient - m) * (1 - self.beta_1))
        u.assign(ops.maximum(u * self.beta_2, ops.abs(gradient)))
        variable.assign_sub(m * rate / (u + self.epsilon))


@catalog.add("nadam")
class Nadam(Optimizer):
    """Adam with Nesterov's momentum, which at step t is beta_1 * (1 - 0.96^t / 2)."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.beta_1 = fraction("beta_1", beta_1)
        self.beta_2 = fraction("beta_2", beta_2)
        self.epsilon = epsilon

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity")]

    def build(self, variables: Iterable[Variable]) -> None:
        super().build(variables)
        self._product = self.add_variable((), "ones", name="momentum_product")

    def _momentum(self, t: Any) -> Any:
        return self.beta_1 * (1 - 0.5 * 0.96**t)

    def _product_after(self, steps: int) -> Array:
        """The product of the momenta so far, for files that lack it. After 100,000 steps it is negligible."""
        return np.asarray(np.prod(self._momentum(np.arange(1.0, min(steps, 100_000) + 1))))

    def _update(self, gradients: list[Tensor], weights: list[Variable]) -> None:
        self._product.assign(self._product * self._momentum(ops.cast(self.iterations + 1, "float32")))
        super()._update(gradients, weights)

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        t = ops.cast(self.iterations + 1, variable.dtype)
        now, coming = self._momentum(t), self._momentum(t + 1)
        m, v = self._slots.get(variable, "momentum"), self._slots.get(variable, "velocity")
        m.assign_add((gradient - m) * (1 - self.beta_1))
        beta_2 = ops.cast(self.beta_2, variable.dtype)  # rounded here as in its power, so that the errors cancel
        v.assign_add((gradient * gradient - v) * (1 - beta_2))
        ahead = m * (coming / (1 - self._product * coming)) + gradient * ((1 - now) / (1 - self._product))
        variable.assign_sub(ahead * learning_rate / (ops.sqrt(v / (1 - beta_2**t)) + self.epsilon))


@catalog.add("lion")
class Lion(Optimizer):
    """w -= rate * sign(beta_1 * m + (1 - beta_1) * g), and then m = beta_2 * m + (1 - beta_2) * g."""

    def __init__(
        self, learning_rate: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.99, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.beta_1 = fraction("beta_1", beta_1)
        self.beta_2 = fraction("beta_2", beta_2)

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum",)]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        m = self._slots.get(variable, "momentum")
        variable.assign_sub(ops.sign(m * self.beta_1 + gradient * (1 - self.beta_1)) * learning_rate)
        m.assign(m * self.beta_2 + gradient * (1 - self.beta_2))
