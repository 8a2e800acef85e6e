"""The number of this release."""

__version__ = "0.1.0"


def version() -> str:
    """The same as `mirrored.__version__`. It is not a version of Keras."""
    return __version__


# As `mirrored.version`, the function hides this module. This keeps `mirrored.version.__version__` working.
vars(version)["__version__"] = __version__
