"""Data for examples and first experiments."""

from mirrored.datasets import fashion_mnist

__all__ = ["fashion_mnist"]
