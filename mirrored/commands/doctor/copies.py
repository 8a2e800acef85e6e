"""Checks that copy random bytes between two cards, both ways, and time the link."""

from mirrored.devices import links, measured
from mirrored.devices.device import Device, api_of

_SIZES = (4 << 10, 32 << 20)


def between_peers(first: Device, second: Device) -> str:
    if (link := links.topology([first, second]).links[0][1]) == links.NO_ACCESS:
        return "no peer access, so data go through host memory"
    if failure := api_of(first).connect(first, second):
        raise RuntimeError(
            f"Peer copies do not work ({failure}), so training sends these two cards' data through host memory. "
            "The usual cause is the IOMMU or PCIe ACS, which can be turned off in the machine's firmware."
        )
    advice = "Training tries a link with another size, so it would not notice: use all_reduce='host'."
    return f"{link}, {_tried(first, second, link, advice)}"


def by_host(first: Device, second: Device) -> str:
    return _tried(first, second, links.NO_ACCESS, "A card, its slot or the host's memory is faulty.")


def _tried(first: Device, second: Device, link: str, advice: str) -> str:
    """Copy random bytes both ways, verify them, and cache the speed of the slower direction."""
    from mirrored.backends.cuda.probe import TrialCopy

    seconds = 0.0
    for source, target in ((first, second), (second, first)):
        for nbytes in _SIZES:
            trial = TrialCopy(source, target, nbytes, by_host=link == links.NO_ACCESS)
            if not trial.is_faithful():
                raise RuntimeError(f"{nbytes:,} bytes from {source.name} reached {target.name} changed. {advice}")
        seconds = max(seconds, trial.seconds())
    measured.remember(first, second, link, speed := _SIZES[-1] / seconds)
    return f"random bytes arrived intact both ways, at {speed / 1e9:.1f} GB/s"
