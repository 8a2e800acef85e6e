"""Exponential moving averages of the weights, for `use_ema`."""

from typing import Any

from mirrored import ops
from mirrored.variables import Variable


def check(momentum: float, overwrite_frequency: int | None) -> None:
    if not 0 <= momentum <= 1:
        raise ValueError(f"`ema_momentum` must be between 0 and 1, but got {momentum}.")
    if overwrite_frequency is not None and (overwrite_frequency < 1 or overwrite_frequency % 1):
        raise ValueError(f"`ema_overwrite_frequency` must be None or an integer from 1, but got {overwrite_frequency}.")


def follow(average: Variable, weight: Variable, step: Any, momentum: float, overwrite_frequency: int | None) -> None:
    """Move `average` towards `weight`, and copy it into the weight every `overwrite_frequency` steps."""
    average.assign(ops.where(ops.equal(step, 0), weight, average * momentum + weight * (1 - momentum)))
    if overwrite_frequency:
        weight.assign(ops.where((step + 1) % overwrite_frequency == 0, average, weight))
