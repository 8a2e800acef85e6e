"""Process-wide switches. A change applies from the next `fit`, `evaluate` or `predict`."""

from dataclasses import dataclass, replace

__all__ = ["backend", "epsilon", "floatx", "image_data_format", "set_autotune", "set_tf32"]


@dataclass(frozen=True)
class Settings:
    """Whatever changes a compiled program, and so belongs in its cache key."""

    tf32: bool = True
    autotune: bool = True


_settings = Settings()


def current() -> Settings:
    return _settings


def set_tf32(enabled: bool) -> None:
    """Allow (the default) or forbid TensorFloat-32 in the GPU's float32 products and convolutions."""
    global _settings
    _settings = replace(_settings, tf32=bool(enabled))


def set_autotune(enabled: bool) -> None:
    """Choose library kernels by timing (the default), or by fixed heuristics that need no cache to repeat."""
    global _settings
    _settings = replace(_settings, autotune=bool(enabled))


def floatx() -> str:
    """The default floating-point type."""
    return "float32"


def epsilon() -> float:
    """The small number that keeps divisions and logarithms finite."""
    return 1e-7


def image_data_format() -> str:
    """Where images keep their channels."""
    return "channels_last"


def backend() -> str:
    """Where Keras gives the name of the library that it runs on."""
    return "mirrored"
