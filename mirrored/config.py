"""Process-wide switches. A change applies from the next `fit`, `evaluate` or `predict`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mirrored.mixed_precision import dtype_policy, set_dtype_policy
from mirrored.omitted import explain_omitted

__all__ = [
    "backend",
    "dtype_policy",
    "epsilon",
    "floatx",
    "image_data_format",
    "set_autotune",
    "set_dtype_policy",
    "set_image_data_format",
    "set_tf32",
]


DATA_FORMATS = ("channels_last", "channels_first")


@dataclass(frozen=True)
class Settings:
    """The settings that affect a compiled program, and so belong in its cache key."""

    tf32: bool = True
    autotune: bool = True
    image_data_format: str = "channels_last"
    may_time: bool = True  # internal: whether loading may time library kernels for new shapes


_settings = Settings()


def current() -> Settings:
    return _settings


def set_tf32(enabled: bool) -> None:
    """Allow (the default) or forbid TensorFloat-32 in float32 matmuls and convolutions on a GPU.

    TF32 rounds their inputs to 10 bits of mantissa, which is faster on Ampere and later cards. Turn it off to compare
    results closely with the CPU's.

    ```pycon
    >>> mirrored.config.set_tf32(False)  # strict float32 from the next `fit` on

    ```
    """
    global _settings
    _settings = replace(_settings, tf32=bool(enabled))


def set_autotune(enabled: bool) -> None:
    """Choose cuBLAS and cuDNN kernels by timing them (the default), or by fixed heuristics.

    Timed choices are cached on disk, so a rerun repeats bit for bit while the cache lasts. Heuristics repeat without
    one.

    ```pycon
    >>> mirrored.config.set_autotune(False)

    ```
    """
    global _settings
    _settings = replace(_settings, autotune=bool(enabled))


def floatx() -> str:
    """The default floating-point type."""
    return "float32"


def epsilon() -> float:
    """The small number that keeps divisions and logarithms finite."""
    return 1e-7


def image_data_format() -> str:
    """ "channels_last" or "channels_first": the default `data_format` of layers and ops."""
    return _settings.image_data_format


def set_image_data_format(data_format: str) -> None:
    """Choose "channels_last" (the default) or "channels_first". Layers that exist already keep theirs."""
    global _settings
    if data_format not in DATA_FORMATS:
        raise ValueError(f"`data_format` must be 'channels_last' or 'channels_first', but got {data_format!r}.")
    _settings = replace(_settings, image_data_format=data_format)


def backend() -> str:
    """The name of the back end, which is always "mirrored"."""
    return "mirrored"


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            "enable_unsafe_deserialization": "Loading never runs code from a file: pass it in `custom_objects`.",
            "set_floatx": "Use `set_dtype_policy`.",
            r"(set_)?max_(epochs|steps_per_epoch)": "Pass `epochs` and `steps_per_epoch` to `fit`.",
            "set_epsilon": "Pass `epsilon` to the layer or optimizer that needs another.",
            r"set_backend \w+_(flash_attention|interactive_logging|traceback_filtering)\w*": "Leave the call out.",
        },
    )
