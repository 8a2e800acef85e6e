"""Strategies, and running a traced function on their devices."""

from mirrored.distribute.strategy import MirroredStrategy

__all__ = ["MirroredStrategy"]
