"""Strategies: which devices and workers a model runs on."""

from mirrored.distribute.multi_worker import MultiWorkerMirroredStrategy
from mirrored.distribute.strategy import MirroredStrategy

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]
