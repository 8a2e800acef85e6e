"""`keras.device`."""

from typing import Any

import mirrored


def device_scope(device_name: str) -> Any:
    """`mirrored.device`, which also takes Keras's names for the CPU."""
    name = device_name.lower() if isinstance(device_name, str) else device_name
    return mirrored.device("cpu" if name == "cpu:0" else name)
