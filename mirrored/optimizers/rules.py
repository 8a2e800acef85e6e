"""The common update rules. After their own arguments, they take those of `Optimizer`."""

from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.optimizers.optimizer import Optimizer, catalog
from mirrored.variables import Variable


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"`{name}` must be between 0 and 1, but got {value}.")
    return value


@catalog.add("sgd")
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    m = momentum * m - rate * g, then w += m. With `nesterov`, w += momentum * m - rate * g.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.momentum = fraction("momentum", momentum)
        self.nesterov = nesterov

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum",)] if self.momentum else []

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        descent = gradient * learning_rate
        if not self.momentum:
            variable.assign_sub(descent)
            return
        m = self._slots.get(variable, "momentum")
        m.assign(m * self.momentum - descent)
        variable.assign_add(m * self.momentum - descent if self.nesterov else m)


@catalog.add("adam")
class Adam(Optimizer):
    """w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    m and v are moving averages of g and g², which decay by `beta_1` and `beta_2`. With `amsgrad`, the largest v so far
    takes the place of v.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.beta_1 = fraction("beta_1", beta_1)
        self.beta_2 = fraction("beta_2", beta_2)
        self.epsilon = epsilon
        self.amsgrad = amsgrad

    def _slot_groups(self) -> list[tuple[str, ...]]:
        return [("momentum", "velocity"), ("velocity_hat",) if self.amsgrad else ()]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        t = ops.cast(self.iterations + 1, variable.dtype)
        rate = learning_rate * ops.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t)
        m, v = self._slots.get(variable, "momentum"), self._slots.get(variable, "velocity")
        m.assign_add((gradient - m) * (1 - self.beta_1))
        v.assign_add((gradient * gradient - v) * (1 - self.beta_2))
        if self.amsgrad:
            largest = self._slots.get(variable, "velocity_hat")
            v = largest.assign(ops.maximum(largest, v))
        variable.assign_sub(m * rate / (ops.sqrt(v) + self.epsilon))


@catalog.add("adamw")
class AdamW(Adam):
    """`Adam` with decoupled weight decay on by default: each step also does w -= rate * weight_decay * w."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("AdamW needs a number for `weight_decay`. For none, use Adam.")
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, *args, **kwargs)


@catalog.add("rmsprop")
class RMSprop(Optimizer):
    """w -= rate * g / sqrt(v + epsilon), where v is a moving average of g² that decays by `rho`.

    `centered` subtracts the squared average of g from v, and `momentum` accumulates the steps.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, *args, **kwargs)
        self.rho = fraction("rho", rho)
        self.momentum = fraction("momentum", momentum)
        self.epsilon = epsilon
        self.centered = centered

    def _slot_groups(self) -> list[tuple[str, ...]]:
        wanted = {"velocity": True, "momentum": self.momentum, "average_gradient": self.centered}
        return [(name,) for name, kept in wanted.items() if kept]

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        v = self._slots.get(variable, "velocity")
        spread = v.assign(v * self.rho + gradient * gradient * (1 - self.rho)).value
        if self.centered:
            mean = self._slots.get(variable, "average_gradient")
            mean.assign(mean * self.rho + gradient * (1 - self.rho))
            spread -= mean * mean
        step = gradient * learning_rate / self._root(spread)
        if self.momentum:
            m = self._slots.get(variable, "momentum")
            step = m.assign(m * self.momentum + step).value
        variable.assign_sub(step)

    def _root(self, spread: Tensor) -> Tensor:
        return ops.sqrt(spread + self.epsilon)
