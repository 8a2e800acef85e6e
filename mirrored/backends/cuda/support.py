"""What old cards cannot do, and what certain releases of NVIDIA's libraries do wrong."""

from typing import NamedTuple

from mirrored.devices.device import Device

_OLDEST = (6, 0)
_CUDNN_WITHOUT_PASCAL_AND_VOLTA = 91100
CUDNN_WITH_REPEATABLE_BLACKWELL_ATTENTION = 91800


class _BadRelease(NamedTuple):
    library: str
    versions: range
    capability: tuple[int, int] | None  # of the cards that it harms, if not all
    fault: str


# The extras in pyproject.toml exclude these, but another package may have brought one.
_BAD_RELEASES = (
    _BadRelease("cuDNN", range(92300, 92400), (8, 6), "has convolutions whose results do not repeat"),
    _BadRelease("cuBLAS", range(120902), None, "can give wrong products, or hang"),
    _BadRelease("cuBLAS", range(130500, 130601), (12, 0), "can reach outside its memory in convolutions"),
)


def release_name(library: str, version: int) -> str:
    """A name such as "cuDNN 9.19.1". Both libraries report that version as 91901."""
    return f"{library} {version // 10000}.{version // 100 % 100}.{version % 100}"


def release_fault(device: Device, library: str, version: int) -> str | None:
    """What is known to be wrong with that release on that card."""
    for bad in _BAD_RELEASES:
        if bad.library == library and version in bad.versions and bad.capability in (None, device.capability):
            fixed = release_name(library, bad.versions.stop)
            return f"{release_name(library, version)} {bad.fault} on {device.model}. Install {fixed} or later."
    return None


def _described(device: Device) -> str:
    return f"{device.model} has compute capability {device.capability[0]}.{device.capability[1]}"


def check_card(device: Device) -> None:
    """Raise if the card is too old for mirrored."""
    if device.capability < _OLDEST:
        raise RuntimeError(
            f"{device.name} is too old: {_described(device)}, and mirrored needs {_OLDEST[0]}.{_OLDEST[1]} (Pascal) or "
            "later. Hide it with `set_visible_devices` or MIRRORED_DEVICES, which may also be 'cpu'."
        )


def obstacle(device: Device, library: str, version: int, dtype: str) -> str | None:
    """Why the library should not even be asked for a kernel on this card."""
    if dtype == "bfloat16" and device.capability < (8, 0):
        return f"{_described(device)}, and bfloat16 needs 8.0. Use the 'mixed_float16' or 'float32' policy"
    if library == "cuDNN" and device.capability < (7, 5) and version >= _CUDNN_WITHOUT_PASCAL_AND_VOLTA:
        return f"{_described(device)}, which cuDNN 9.11 dropped. Run: pip install 'nvidia-cudnn-cu12<9.11'"
    return None
