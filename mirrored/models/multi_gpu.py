"""The way that old Keras scripts ask for several GPUs."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeVar

from mirrored.devices.discovery import list_devices
from mirrored.distribute.strategy import MirroredStrategy
from mirrored.models.model import Model

M = TypeVar("M", bound=Model)


def multi_gpu_model(model: M, gpus: int | Iterable[Any] | None = None) -> M:
    """Bind `model` to that many GPUs, or to those devices, and return it. The default is every visible GPU.

    There is no wrapper: it is the same model, and its files are the same.
    """
    if not isinstance(model, Model):
        raise TypeError(f"`multi_gpu_model` needs a model, but got {model!r}.")
    devices: Any = gpus
    if isinstance(gpus, Integral):
        visible = list_devices("gpu")
        if isinstance(gpus, bool) or not 1 <= int(gpus) <= len(visible):
            raise ValueError(
                f"`gpus={gpus}` must be at least 1 and at most the number of visible GPUs, which is {len(visible)}. "
                "Leave it out to use whatever there is, or list devices, such as ['cpu', 'cpu']."
            )
        devices = visible[: int(gpus)]
    with MirroredStrategy(devices):
        model._remember_scope()
    return model
