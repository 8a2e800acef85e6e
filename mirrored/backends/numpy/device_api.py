"""The `DeviceApi` of the CPU."""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from mirrored.devices.copying import to_host
from mirrored.devices.device import Device


def activated(device: Device) -> AbstractContextManager[object]:
    return nullcontext()


def stream(device: Device) -> None:
    return None


def put(device: Device, array: Any) -> Any:
    on_host = to_host(array)
    return np.asarray(array).copy() if on_host is array else on_host


def copy(destination: Any, source: Any) -> None:
    np.copyto(destination, source)


def connect(first: Device, second: Device) -> None:
    """Replicas on the CPU share its memory."""


def prepare_slices(device: Device, count: int) -> None:
    """Any number of replicas can share the CPU."""


def memory_free(device: Device) -> int | None:
    try:
        found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    return int(found[1]) << 10 if found else None


def release_memory(device: Device) -> None:
    """Nothing is cached."""


def synchronize(device: Device) -> None:
    """There is nothing to wait for, since every call is synchronous."""
