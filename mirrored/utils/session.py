"""Starting afresh."""

import gc

from mirrored import mixed_precision
from mirrored.naming import reset_names


def clear_session(free_memory: bool = True) -> None:
    """Reset the counters behind automatic layer names, and set the dtype policy back to float32.

    Existing models stay usable. `free_memory` also runs the garbage collector, which frees the memory of deleted ones.
    """
    reset_names()
    mixed_precision.set_global_policy("float32")
    if free_memory:
        gc.collect()
