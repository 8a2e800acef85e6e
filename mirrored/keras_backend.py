"""Choosing `mirrored` as the back end of Keras 3. The back end itself is the package `keras_mirrored`."""

import os
import sys

# Keras's interface for back ends is young and private, so only the series that were tested are allowed.
_TESTED_SERIES = ("3.16",)
_INSTALL = "Run `pip install 'mirrored[keras]'`."


def set_as_keras_backend() -> None:
    """Make Keras 3 run on `mirrored`. Call it before `import keras`.

    It sets the environment variables KERAS_BACKEND=mirrored and KERAS_ALLOW_UNOFFICIAL_BACKEND=1, which child processes
    inherit. It raises if Keras is missing, is an untested version, or is imported already with another back end.

    ```pycon
    >>> mirrored.set_as_keras_backend()
    >>> import keras
    >>> keras.backend.backend()
    'mirrored'

    ```
    """
    from importlib import metadata  # slow to import, and most programs never need it

    if (keras := sys.modules.get("keras")) is not None and keras.config.backend() != "mirrored":
        raise RuntimeError(
            f"Keras has been imported already, with the back end {keras.config.backend()!r}. Call "
            "`mirrored.set_as_keras_backend()` before `import keras`. In a notebook, restart the kernel first."
        )
    try:
        check_keras_version(metadata.version("keras"))
    except metadata.PackageNotFoundError:
        raise RuntimeError(f"Keras is not installed. {_INSTALL}") from None
    os.environ.update(KERAS_BACKEND="mirrored", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")


def check_keras_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in _TESTED_SERIES:
        raise RuntimeError(
            f"mirrored is a back end for Keras {' and '.join(_TESTED_SERIES)}, but Keras {version} is installed. "
            + _INSTALL
        )
