"""Starting afresh."""

import gc

from mirrored import mixed_precision
from mirrored.naming import reset_names


def clear_session(free_memory: bool = True) -> None:
    """Restart the automatic names of layers, and go back to the float32 policy. Models stay usable."""
    reset_names()
    mixed_precision.set_global_policy("float32")
    if free_memory:
        gc.collect()
