"""The way that old Keras scripts ask for several GPUs."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeVar

from mirrored.devices.discovery import list_devices
from mirrored.distribute.strategy import MirroredStrategy
from mirrored.models.model import Model

M = TypeVar("M", bound=Model)


def multi_gpu_model(model: M, gpus: int | Iterable[Any] | None = None) -> M:
    """Make `model` run on several devices from now on, and return it. This is for old Keras scripts.

    `gpus` is a number of GPUs or a list of devices, and defaults to every visible GPU. The model is not wrapped, so it
    saves and loads as usual.

    ```pycon
    >>> model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    >>> mirrored.multi_gpu_model(model, ["cpu", "cpu"]) is model  # or `gpus=2`
    True

    ```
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
