"""Memory and programs on real devices. A back end is imported only when a device of its kind is used."""

import gc
import threading
from collections import deque
from typing import Any
from weakref import WeakValueDictionary

from mirrored.backends.base import Backend
from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.devices import cards, memory
from mirrored.devices.device import Device, DeviceApi, api_of, register
from mirrored.devices.state import per_process

_lock = threading.Lock()


@per_process
def _backends() -> WeakValueDictionary[tuple[tuple[Device, ...], ProcessGroup], Backend]:
    return WeakValueDictionary()


@per_process
def _recent() -> deque[Backend]:
    """The latest back ends, kept alive for the next model because pinning their host memory is slow."""
    return deque(maxlen=8)


def backend_for(devices: tuple[Device, ...], group: ProcessGroup = ALONE) -> Backend:
    """The back end for one replica on each of `devices`, which are all of one kind."""
    memory.collect_deleted_models()  # before the next one takes any
    return shared_backend(devices, group)


def shared_backend(devices: tuple[Device, ...], group: ProcessGroup = ALONE) -> Backend:
    """As `backend_for`, without collecting deleted models first. It is for callers that allocate nothing."""
    with _lock:
        if (backend := _backends().get((devices, group))) is None:
            backend = _backends()[devices, group] = _new_backend(devices, group)
            _recent().append(backend)
        return backend


def gpu_interchange() -> Any:
    """The module whose `borrow` and `to_dlpack` share GPU memory with other libraries."""
    return _cuda_api()


def release_memory() -> None:
    """Return unused device memory to the system, so that another library or process can have it.

    This frees the memory of deleted models, the programs that were cached for calls outside a step, and the blocks in
    CuPy's memory pools. Models and arrays that are still in use keep theirs.

    ```pycon
    >>> model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(2)])
    >>> del model
    >>> mirrored.release_memory()

    ```
    """
    memory.caches().clear()
    _recent().clear()
    gc.collect()
    for gpu in cards.gpus_in_use():
        api_of(gpu).release_memory(gpu)


def _new_backend(devices: tuple[Device, ...], group: ProcessGroup) -> Backend:
    if devices[0].kind == "cpu":
        from mirrored.backends.numpy.backend import NumpyBackend

        return NumpyBackend(devices, group)
    from mirrored.backends.cuda.backend import CudaBackend

    return CudaBackend(devices, group)


def _numpy_api() -> DeviceApi:
    from mirrored.backends.numpy import device_api

    return device_api


def _cuda_api() -> DeviceApi:
    from mirrored.backends.cuda import device_api

    return device_api


register("cpu", _numpy_api)
register("gpu", _cuda_api)
