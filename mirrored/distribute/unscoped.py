"""The default placement, for a model that has never been inside a scope."""

import sys
import warnings

from mirrored.cluster.joining import joined
from mirrored.devices.device import Device, Placement
from mirrored.devices.discovery import default_device

_workers_own: Placement | None = None


def reserve(device: Device) -> None:
    """Make `device` this worker's default. Otherwise all the workers of a node would default to its first GPU."""
    global _workers_own
    _workers_own = Placement((device,))


def placement() -> Placement:
    return _workers_own or Placement((default_device(),))


def warn_of_tensorflows_scope() -> None:
    distribute = getattr(sys.modules.get("tensorflow"), "distribute", None)
    if distribute is not None and distribute.has_strategy():
        warnings.warn(
            "A `tf.distribute` strategy is in force, but it does nothing for mirrored's models. "
            "Write `with mirrored.MirroredStrategy():` in its place.",
            stacklevel=3,
        )


def warn_of_separate_fits(chosen: Placement) -> None:
    """Warn if each worker trains its own copy. Rank 1 warns, since the chief may train alone on purpose."""
    if chosen is _workers_own and joined().rank == 1:  # a scope's placement may be equal, but is never this one
        warnings.warn(
            "This model has never been inside the strategy's scope, so each worker trains a separate copy, and "
            "writes its own files. Build, load or fit it inside `with strategy:`. If that is what you want, say so "
            "with `with strategy.devices[0]:`.",
            stacklevel=3,
        )
