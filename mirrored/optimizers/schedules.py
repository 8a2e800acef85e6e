"""Learning rates that follow the step count."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.serialization import Catalog, Configurable, custom_object_scope, serialize

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "deserialize",
    "serialize",
]

catalog: Catalog["LearningRateSchedule"] = Catalog("learning rate schedule")


class LearningRateSchedule(Configurable):
    """Base class of schedules, to pass as an optimizer's `learning_rate`.

    A subclass defines `__call__(step)` with `mirrored.ops`, because it is traced into the step. Steps count from 0.
    """

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(step)`.")


def _positive(name: str, steps: float) -> float:
    if steps <= 0:
        raise ValueError(f"`{name}` must be positive, but got {steps}.")
    return steps


def _periods(step: Any, length: float) -> Tensor:
    """`step / length`, in float64 so that a period ends at exactly the right step, however long the run."""
    return ops.cast(step, "float64") / length


def _half_wave(progress: Tensor) -> Tensor:
    """From 1 at 0 down to 0 at 1."""
    return 0.5 * (1 + ops.cos(math.pi * progress))


@catalog.add()
class ExponentialDecay(LearningRateSchedule):
    """initial_learning_rate * decay_rate^(step / decay_steps). `staircase` rounds the quotient down."""

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        name: str = "ExponentialDecay",
    ) -> None:
        self.initial_learning_rate, self.decay_rate = initial_learning_rate, decay_rate
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.staircase, self.name = staircase, name

    def __call__(self, step: Any) -> Tensor:
        periods = _periods(step, self.decay_steps)
        factor = ops.power(self.decay_rate, ops.floor(periods) if self.staircase else periods)
        return ops.cast(factor * self.initial_learning_rate, "float32")


@catalog.add()
class InverseTimeDecay(LearningRateSchedule):
    """initial_learning_rate / (1 + decay_rate * step / decay_steps). `staircase` rounds the quotient down."""

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        name: str = "InverseTimeDecay",
    ) -> None:
        self.initial_learning_rate, self.decay_rate = initial_learning_rate, decay_rate
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.staircase, self.name = staircase, name

    def __call__(self, step: Any) -> Tensor:
        periods = _periods(step, self.decay_steps)
        divisor = 1 + (ops.floor(periods) if self.staircase else periods) * self.decay_rate
        return ops.cast(self.initial_learning_rate / divisor, "float32")


@catalog.add()
class PolynomialDecay(LearningRateSchedule):
    """Falls to `end_learning_rate` as (1 - step / decay_steps)^power, and stays there.

    With `cycle` it rises again, as if `decay_steps` had been its next multiple all along.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        name: str = "PolynomialDecay",
    ) -> None:
        self.initial_learning_rate, self.end_learning_rate = initial_learning_rate, end_learning_rate
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.power, self.cycle, self.name = power, cycle, name

    def __call__(self, step: Any) -> Tensor:
        periods = _periods(step, self.decay_steps)
        progress = periods / ops.maximum(ops.ceil(periods), 1) if self.cycle else ops.minimum(periods, 1)
        span = self.initial_learning_rate - self.end_learning_rate
        return ops.cast((1 - progress) ** self.power * span + self.end_learning_rate, "float32")


@catalog.add()
class PiecewiseConstantDecay(LearningRateSchedule):
    """`values[i]` up to and including step `boundaries[i]`, and the last value from then on."""

    def __init__(self, boundaries: Sequence[float], values: Sequence[float], name: str = "PiecewiseConstant") -> None:
        if len(values) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
            raise ValueError(
                "PiecewiseConstantDecay needs `boundaries` in rising order and one more of `values`, "
                f"but got {boundaries} and {values}."
            )
        self.boundaries, self.values, self.name = boundaries, values, name

    def __call__(self, step: Any) -> Tensor:
        rate = ops.cast(self.values[0], "float32")
        for boundary, value in zip(self.boundaries, self.values[1:], strict=True):
            rate = ops.where(ops.greater(step, int(boundary)), float(value), rate)
        return rate


@catalog.add()
class CosineDecay(LearningRateSchedule):
    """Falls along half a cosine for `decay_steps`, to `alpha` times its starting value.

    With a `warmup_target`, it first moves there linearly over `warmup_steps`, and decays from that value.
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        alpha: float = 0.0,
        name: str = "CosineDecay",
        warmup_target: float | None = None,
        warmup_steps: int = 0,
    ) -> None:
        self.initial_learning_rate, self.alpha, self.name = initial_learning_rate, alpha, name
        self.decay_steps = _positive("decay_steps", decay_steps)
        self.warmup_target, self.warmup_steps = warmup_target, warmup_steps

    def __call__(self, step: Any) -> Tensor:
        start = self.initial_learning_rate
        peak, warmup = (start, 0) if self.warmup_target is None else (self.warmup_target, self.warmup_steps)
        progress = ops.minimum(_periods(step, self.decay_steps) - warmup / self.decay_steps, 1)
        rate = (_half_wave(progress) * (1 - self.alpha) + self.alpha) * peak
        if warmup:
            rate = ops.where(progress < 0, _periods(step, warmup) * (peak - start) + start, rate)
        return ops.cast(rate, "float32")


@catalog.add()
class CosineDecayRestarts(LearningRateSchedule):
    """One `CosineDecay` after another, each `t_mul` times as long and `m_mul` times as high as the last."""

    def __init__(
        self,
        initial_learning_rate: float,
        first_decay_steps: float,
        t_mul: float = 2.0,
        m_mul: float = 1.0,
        alpha: float = 0.0,
        name: str = "SGDRDecay",
    ) -> None:
        self.initial_learning_rate, self.alpha, self.name = initial_learning_rate, alpha, name
        self.first_decay_steps = _positive("first_decay_steps", first_decay_steps)
        self.t_mul, self.m_mul = _positive("t_mul", t_mul), m_mul

    def __call__(self, step: Any) -> Tensor:
        periods, growth = _periods(step, self.first_decay_steps), self.t_mul
        if growth == 1:
            restarts = ops.floor(periods)
            progress = periods - restarts
        else:
            stretch = 1 + periods * (growth - 1)  # growth^restarts at each restart, and linear in between
            restarts = ops.floor(ops.log(stretch) / math.log(growth) + 1e-12)  # rounding must not delay a restart
            progress = (stretch / ops.power(growth, restarts) - 1) / (growth - 1)
        height = ops.power(self.m_mul, restarts) * _half_wave(progress)
        return ops.cast((height * (1 - self.alpha) + self.alpha) * self.initial_learning_rate, "float32")


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> LearningRateSchedule:
    """The schedule that a config describes. `custom_objects` maps names to your own classes."""
    with custom_object_scope(custom_objects):
        return catalog.get(config)
