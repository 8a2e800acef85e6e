"""The name by which release 0.1.0's pickles refer to a variable's storage."""

from mirrored.runtime.storage import Storage

__all__ = ["Storage"]
