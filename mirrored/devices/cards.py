"""The cards that CUDA shows this process. This needs only NVIDIA's driver, and creates no context."""

import ctypes
import importlib.util
import multiprocessing
import os
import sys
import uuid
import warnings
from dataclasses import dataclass
from typing import Any

from mirrored.devices.device import Device
from mirrored.devices.state import per_process

_CUDA_MODULES = ("cuda.bindings", "nvmath", "cudnn")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_NO_DRIVER_OR_CARD = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
_NOT_INITIALIZED = 3
_IMPORTED_IN = os.getpid()


@dataclass
class _Startup:
    pid: int | None = None  # of the process that started CUDA


_startup = per_process(_Startup)


def forked_after_start() -> bool:
    """Whether this process was forked from one that had initialized CUDA, and so cannot use it."""
    return _startup().pid not in (None, os.getpid())


def is_child_process() -> bool:
    return os.getpid() != _IMPORTED_IN or multiprocessing.parent_process() is not None


def fork_error() -> RuntimeError:
    return RuntimeError(
        "This process was forked after its parent had started CUDA, so it cannot use a GPU. Start it with "
        "multiprocessing.get_context('spawn'), or use mirrored.experiments.Pool, or fork before any use of a GPU."
    )


def usable_gpus() -> tuple[Device, ...]:
    """Every card that CUDA_VISIBLE_DEVICES allows, whatever this process has chosen among them."""
    if forked_after_start():
        raise fork_error()
    return _find_gpus()


def gpus_in_use() -> list[Device]:
    """The cards on which this process has a context, be it ours or CuPy's."""
    started = _startup().pid is not None or "cupy" in sys.modules
    return [gpu for gpu in usable_gpus() if has_context(gpu)] if started else []


def has_context(gpu: Device) -> bool:
    """Whether the card's primary context is active in this process."""
    driver, flags, active = libcuda(), ctypes.c_uint(), ctypes.c_int()
    card = _ask(driver.cuDeviceGet, gpu.index)
    has_failed = driver.cuDevicePrimaryCtxGetState(card, ctypes.pointer(flags), ctypes.pointer(active))
    return bool(has_failed or active.value)  # only a context can be what has failed


def can_access_peer(gpu: Device, peer: Device) -> bool:
    driver = libcuda()
    return bool(_ask(driver.cuDeviceCanAccessPeer, *(_ask(driver.cuDeviceGet, each.index) for each in (gpu, peer))))


def attributes(gpu: Device, *numbers: int) -> list[int]:
    """The card's values for these members of CUdevice_attribute."""
    driver = libcuda()
    return [_ask(driver.cuDeviceGetAttribute, number, _ask(driver.cuDeviceGet, gpu.index)) for number in numbers]


def driver_version() -> int | None:
    """The newest CUDA that the driver supports, such as 12040 for 12.4."""
    driver = libcuda()
    return _ask(driver.cuDriverGetVersion) if driver else None


def installation_advice() -> str | None:
    """The command to suggest if there is a card but not the libraries to use it, or else None."""
    driver = libcuda()
    if not driver or has_libraries() or not (gpus := _start(driver)):
        return None
    new_enough = (driver_version() or 0) >= 13000 and min(gpu.capability for gpu in gpus) >= (7, 5)
    return (
        f"Found {gpus[0].model}, but not the CUDA libraries, so training runs on the CPU. To use the GPU, "
        f"run this in your clone of mirrored: pip install '.[cuda{13 if new_enough else 12}]'"
    )


@per_process
def _find_gpus() -> tuple[Device, ...]:
    driver = libcuda()
    gpus = _start(driver) if driver else ()
    if gpus and (advice := installation_advice()):
        warnings.warn(advice, stacklevel=6)
        return ()
    return gpus


@per_process
def has_libraries() -> bool:
    try:
        return all(importlib.util.find_spec(module) for module in _CUDA_MODULES)
    except ImportError:
        return False


@per_process
def libcuda() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _start(driver: Any) -> tuple[Device, ...]:
    """Initialize the driver, and list its cards."""
    status = driver.cuInit(0)
    if status == _NOT_INITIALIZED and os.getpid() != _IMPORTED_IN:  # another library started CUDA in the parent
        raise fork_error()
    if status:
        if status not in _NO_DRIVER_OR_CARD:
            warnings.warn(f"NVIDIA's driver failed to start (error {status}), so no GPU is used.", stacklevel=7)
        return ()
    _startup().pid = os.getpid()
    return tuple(_describe(driver, index) for index in range(_ask(driver.cuDeviceGetCount)))


def _describe(driver: Any, index: int) -> Device:
    card = _ask(driver.cuDeviceGet, index)
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGetName(name, len(name), card)
    driver.cuDeviceGetUuid_v2(identity, card)
    major, minor = (_ask(driver.cuDeviceGetAttribute, a, card) for a in _CAPABILITY_ATTRIBUTES)
    memory, model = _ask(driver.cuDeviceTotalMem_v2, card, result=ctypes.c_size_t), name.value.decode()
    prefix = "MIG" if "MIG" in model.split() else "GPU"
    return Device("gpu", index, f"{prefix}-{uuid.UUID(bytes=identity.raw)}", model, memory, (major, minor))


def _ask(function: Any, *arguments: int, result: Any = ctypes.c_int) -> int:
    """Call a driver function that returns its answer through its first argument."""
    answer = result()
    if status := function(ctypes.pointer(answer), *arguments):
        raise RuntimeError(f"NVIDIA's driver failed with error {status} while listing the cards.")
    return answer.value
