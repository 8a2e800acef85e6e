"""The one source of seeds for initial weights, shuffling and random layers."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

_source = random.Random()
_listeners: list[Callable[[int], object]] = []


def set_random_seed(seed: int) -> None:
    """Seed initial weights, shuffling and dropout. They are then the same on any number of devices.

    As in Keras, this also seeds Python's and NumPy's global generators.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"The seed must be an integer from 0 to 2**32 - 1, but got {seed!r}.")
    _source.seed(f"mirrored {seed}")
    random.seed(int(seed))
    np.random.seed(seed)  # noqa: NPY002
    for listener in _listeners:
        listener(int(seed))


def on_reset(listener: Callable[[int], object]) -> None:
    """Have `set_random_seed` call `listener(seed)`, for generators in modules that this one cannot import."""
    _listeners.append(listener)


def get_state() -> Any:
    """The state of the generator behind `next_seed`, ready for JSON."""
    return _source.getstate()


def set_state(state: Any) -> None:
    version, words, spare = state
    _source.setstate((version, tuple(words), spare))


def next_seed() -> int:
    """A fresh seed. The user's own draws from `random` or NumPy do not move this sequence."""
    return _source.getrandbits(63)
