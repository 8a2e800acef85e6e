"""`numpy.where` without its branch, which a random mask such as a ReLU's mispredicts half of the time."""

import numpy as np

from mirrored.graph.tensor import Array


def select(condition: Array, a: Array, b: Array) -> Array:
    """`numpy.where(condition, a, b)`, for `a` and `b` of one dtype."""
    if condition.size == 1 and a.shape == b.shape and a.ndim >= condition.ndim:
        return a if condition else b
    if condition.size < 1024:
        return np.where(condition, a, b)
    if a.shape == b.shape == condition.shape and condition.all():  # as when it checks for NaN
        return a
    bits = np.dtype(f"u{a.itemsize}")
    if b.size == 1 and b.ndim <= a.ndim and not b.view(bits):
        return (a.view(bits) * condition).view(a.dtype)
    return (b.view(bits) ^ (a.view(bits) ^ b.view(bits)) * condition).view(a.dtype)
