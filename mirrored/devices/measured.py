"""The speeds of links, as `mirrored doctor` has timed them. They are kept on disk, so that what they decide repeats."""

from mirrored import cache
from mirrored.devices import nvml
from mirrored.devices.device import Device
from mirrored.devices.state import per_process

_KIND = "links"
_REAL_CHANGE = 1.25  # a smaller ratio between two timings is taken for noise


@per_process
def _recalled() -> dict[tuple[frozenset[Device], str], float | None]:
    """The speeds read so far, so that a `doctor` in another process does not change this one's plans."""
    return {}


def speed(first: Device, second: Device, link: str) -> float | None:
    """Bytes a second between two cards, over that kind of link, if it has been timed."""
    if (path := (frozenset((first, second)), link)) not in _recalled():
        stored = cache.load(_KIND, _key(first, second, link))
        _recalled()[path] = float(stored) if stored else None
    return _recalled()[path]


def remember(first: Device, second: Device, link: str, bytes_a_second: float) -> None:
    """Store a measured speed, unless it is close to the stored one: measuring again should change no result."""
    known = speed(first, second, link)
    if known is None or max(known / bytes_a_second, bytes_a_second / known) > _REAL_CHANGE:
        cache.remove(_KIND, key := _key(first, second, link))
        cache.store(_KIND, key, repr(bytes_a_second).encode())
        del _recalled()[frozenset((first, second)), link]


def _key(first: Device, second: Device, link: str) -> str:
    """The cache key. It has the PCIe generation, since a card that moves to another slot may get another link."""
    return f"{sorted((str(gpu.uuid), nvml.pcie_generation(gpu)) for gpu in (first, second))} {link}"
