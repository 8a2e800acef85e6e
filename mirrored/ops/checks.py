"""Argument checks that ops, layers, losses and metrics share, so that errors read alike. Each returns the value."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def one_of(name: str, value: T, choices: Iterable[Any]) -> T:
    if value not in (listed := list(choices)):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, listed))}, but got {value!r}.")
    return value


def keyword(name: str, value: Any, choices: Iterable[str]) -> str:
    """`one_of`, ignoring the case of a string."""
    return one_of(name, value.lower() if isinstance(value, str) else value, choices)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer, but got {value!r}.")
    return int(value)


def positives(name: str, value: Any, count: int) -> tuple[int, ...]:
    """One size for each of `count` axes. A single integer stands for all."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"`{name}` must be an integer or {count} of them, but got {value!r}.")
    return tuple(positive(name, item) for item in values)


def fraction(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= float(value) <= 1:
        raise ValueError(f"`{name}` must be a number from 0 to 1, but got {value!r}.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not float(value) >= 0:
        raise ValueError(f"`{name}` must be a number of 0 or more, but got {value!r}.")
    return float(value)
