"""Choosing the devices that a model is mirrored on."""

from collections.abc import Iterable
from typing import Self

from mirrored.devices import claims, discovery
from mirrored.devices.device import CPU, Device, Scope


class MirroredStrategy(Scope):
    """Inside `with MirroredStrategy():`, each batch is split across the devices, with one device's result.

    `devices` holds `Device`s, GPU numbers or names. A device that is listed several times gets several
    replicas. The default is every visible GPU, or the CPU if there is none.
    """

    def __init__(self, devices: Iterable[Device | int | str] | None = None) -> None:
        self._devices = discovery.resolve((discovery.list_devices("gpu") or [CPU]) if devices is None else devices)
        if not self._devices:
            raise ValueError("devices is empty. Leave it out to use every GPU, or the CPU if there is none.")
        if len({device.kind for device in self._devices}) > 1:
            raise ValueError(f"devices must be all GPUs or all 'cpu', but got {[d.name for d in self._devices]}.")
        claims.warn_if_taken(self._devices, claims.occupant if devices is None else claims.claimant)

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
