"""Copying users' arrays between devices."""

from typing import Any

import numpy as np

from mirrored.devices import cards
from mirrored.devices.device import CPU, Device, api_of


def copy(destination: Any, source: Any) -> None:
    """Fill one NumPy or CuPy array from another, on any two devices.

    Between two GPUs it uses a peer link that has passed a test with random bytes, or else pinned host memory. It waits
    for the work that is queued on both devices, and the copy is complete when it returns.

    - `destination`: the array to overwrite.
    - `source`: an array of the same shape and dtype. Arrays on a GPU must be contiguous.

    ```pycon
    >>> destination = np.zeros(3)
    >>> mirrored.copy(destination, np.arange(3.0))
    >>> destination
    array([0., 1., 2.])

    ```
    """
    target, origin = device_of(destination, "destination"), device_of(source, "source")
    if (destination.shape, destination.dtype) != (source.shape, source.dtype):
        raise ValueError(
            f"`destination` is {destination.dtype}{list(destination.shape)} and `source` is "
            f"{source.dtype}{list(source.shape)}, but they must be alike. Reshape or convert `source` first."
        )
    api_of(origin if target == CPU else target).copy(destination, source)


def to_host(value: Any) -> Any:
    """A host copy of a GPU array of CuPy, Numba or PyTorch. Anything else is returned as it is."""
    for method in ("get", "copy_to_host", "cpu"):
        if hasattr(value, method) and hasattr(value, "__cuda_array_interface__"):
            return getattr(value, method)()
    return value


def device_of(array: Any, argument: str = "array") -> Device:
    """The device that holds a NumPy or CuPy array. `argument` names it in the error for any other type."""
    if isinstance(array, np.ndarray):
        return CPU
    if not (hasattr(array, "__cuda_array_interface__") and hasattr(getattr(array, "device", None), "id")):
        raise TypeError(f"`{argument}` must be a NumPy or CuPy array, but got a {type(array).__name__}.")
    return cards.usable_gpus()[array.device.id]
