"""Which devices exist. This needs only NVIDIA's driver, and creates no CUDA context."""

import ctypes
import importlib.util
import operator
import re
import sys
import uuid
import warnings
from functools import cache
from typing import Any

from mirrored.devices.device import CPU, Device

_CUDA_MODULES = ("cuda.bindings", "nvmath", "cudnn")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_NO_DRIVER_OR_CARD = (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE


def list_devices(kind: str | None = None) -> list[Device]:
    """The usable devices: the GPUs, then the CPU. `kind` is "gpu" or "cpu"."""
    wanted = kind.lower() if isinstance(kind, str) else kind
    if wanted not in (None, "gpu", "cpu"):
        raise ValueError(f"kind must be 'gpu', 'cpu' or None, but got {kind!r}.")
    return [*(_usable_gpus() if wanted != "cpu" else ()), *([CPU] if wanted != "gpu" else [])]


def device(name: Device | int | str) -> Device:
    """A device from a GPU's number, a name ("cpu", "gpu:1", "/GPU:1") or a UUID.

    `with mirrored.device("gpu:1"):` runs the models inside on that device alone.
    """
    if isinstance(name, Device):
        return name
    if not isinstance(name, str) and (isinstance(name, bool) or not hasattr(name, "__index__")):
        raise TypeError(f"A device is a number, a name such as 'gpu:0' or a Device, but got {name!r}.")
    text = name.strip().lower() if isinstance(name, str) else str(operator.index(name))
    text = re.sub(r"^/?(device:)?", "", text)
    if text in ("cpu", "cpu:0"):
        return CPU
    found = [gpu for gpu in _usable_gpus() if _answers_to(gpu, text)]
    if len(found) != 1:
        known = ", ".join(device.name for device in list_devices())
        raise ValueError(f"There is no device {name!r}. The usable devices are: {known}.")
    return found[0]


def default_device() -> Device:
    return list_devices()[0]


def _answers_to(gpu: Device, text: str) -> bool:
    if text.startswith(("gpu-", "mig-")):
        return len(text) > 4 and str(gpu.uuid)[4:].startswith(text[4:])
    return text in (gpu.name, str(gpu.index), f"cuda:{gpu.index}") or (text == "gpu" and gpu.index == 0)


@cache
def _usable_gpus() -> tuple[Device, ...]:
    driver = _load_driver()
    gpus = _cards(driver) if driver else ()
    if gpus and not all(map(_is_installed, _CUDA_MODULES)):
        new_enough = _ask(driver.cuDriverGetVersion) >= 13000 and min(g.capability for g in gpus) >= (7, 5)
        warnings.warn(
            f"Found {gpus[0].model}, but not the CUDA libraries, so training runs on the CPU. To use the GPU, "
            f"run this in your clone of mirrored: pip install '.[cuda{13 if new_enough else 12}]'",
            stacklevel=3,
        )
        return ()
    return gpus


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _load_driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _cards(driver: Any) -> tuple[Device, ...]:
    status = driver.cuInit(0)
    if status and status not in _NO_DRIVER_OR_CARD:
        warnings.warn(f"NVIDIA's driver failed to start (error {status}), so no GPU is used.", stacklevel=4)
    return () if status else tuple(_describe(driver, i) for i in range(_ask(driver.cuDeviceGetCount)))


def _describe(driver: Any, index: int) -> Device:
    card = _ask(driver.cuDeviceGet, index)
    model, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGetName(model, len(model), card)
    driver.cuDeviceGetUuid_v2(identity, card)
    major, minor = (_ask(driver.cuDeviceGetAttribute, a, card) for a in _CAPABILITY_ATTRIBUTES)
    memory = _ask(driver.cuDeviceTotalMem_v2, card, result=ctypes.c_size_t)
    return Device("gpu", index, f"GPU-{uuid.UUID(bytes=identity.raw)}", model.value.decode(), memory, (major, minor))


def _ask(function: Any, *arguments: int, result: Any = ctypes.c_int) -> int:
    answer = result()
    if status := function(ctypes.pointer(answer), *arguments):
        raise RuntimeError(f"NVIDIA's driver failed with error {status} while listing the cards.")
    return answer.value
