"""Memory and programs on real devices. A back end is imported only when a device of its kind is used."""

from functools import cache

from mirrored.backends.base import Backend
from mirrored.devices.device import Device


@cache
def backend_for(devices: tuple[Device, ...]) -> Backend:
    """The back end for one replica on each of `devices`, which are all of one kind."""
    if devices[0].kind == "cpu":
        from mirrored.backends.numpy.backend import NumpyBackend

        return NumpyBackend(devices)
    from mirrored.backends.cuda.backend import CudaBackend

    return CudaBackend(devices)
