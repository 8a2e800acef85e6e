"""Choosing the devices that a model is mirrored on."""

from collections.abc import Iterable
from typing import Self

from mirrored.devices import discovery
from mirrored.devices.device import CPU, Device, Scope


class MirroredStrategy(Scope):
    """Inside `with MirroredStrategy():`, each batch is split across the devices, with one device's result.

    `devices` holds `Device`s, GPU numbers or names. A device that is listed several times gets several
    replicas. The default is every visible GPU, or the CPU if there is none.
    """

    def __init__(self, devices: Iterable[Device | int | str] | None = None) -> None:
        if devices is None:
            devices = discovery.list_devices("gpu") or [CPU]
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise TypeError(f"devices must be a list, such as [0, 1] or ['gpu:0'], but got {devices!r}.")
        self._devices = tuple(map(discovery.device, devices))
        if not self._devices:
            raise ValueError("devices is empty. Leave it out to use every GPU, or the CPU if there is none.")
        if len({device.kind for device in self._devices}) > 1:
            raise ValueError(f"devices must be all GPUs or all 'cpu', but got {[d.name for d in self._devices]}.")

    @property
    def devices(self) -> tuple[Device, ...]:
        return self._devices

    @property
    def num_replicas_in_sync(self) -> int:
        return len(self._devices)

    def scope(self) -> Self:
        """The strategy itself, for scripts that were written for TensorFlow."""
        return self

    def __repr__(self) -> str:
        return f"MirroredStrategy({[device.name for device in self._devices]})"
