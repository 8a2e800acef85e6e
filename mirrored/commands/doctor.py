"""The `doctor` command. Each check returns what it found, or raises what is wrong."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from itertools import combinations

import numpy as np

from mirrored import config, layers, seeds
from mirrored.devices import cards, discovery, links
from mirrored.devices.device import CPU, Device, api_of
from mirrored.distribute import MirroredStrategy
from mirrored.graph.tensor import Array
from mirrored.models import Sequential
from mirrored.version import __version__

_PACKAGES = re.compile(
    r"numpy|h5py|(mpi|nccl)4py|cuda-bindings|cupy.*|nvmath-python|nvidia-(cublas|cuda-nvrtc|cudnn|ml-py|nccl).*"
)
_TOLERANCE = 1e-5


def check() -> int:
    failures = 0
    for title, find in _checks():
        print(f"{title}: ", end="", flush=True)  # first, so that a check which hangs has a name
        try:
            print(find())
        except Exception as error:
            failures += 1
            print(f"FAILED. {error}")
    print(f"{failures} check{'s' * (failures > 1)} failed." if failures else "All is well.")
    return int(failures > 0)


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    yield "Installation", _installation
    yield "Driver", _driver
    gpus = discovery.list_devices("gpu")
    for source, target in combinations(gpus, 2):
        yield f"Copies between {source.name} and {target.name}", partial(_copy, source, target)
    for gpu in gpus:
        yield f"Training on {gpu.name} against the CPU", partial(_agreement, [gpu], [CPU])
    several = gpus if len(gpus) > 1 else (gpus or [CPU]) * 2
    names = ", ".join(device.name for device in several)
    yield f"Training on {names} against {several[0].name} alone", partial(_agreement, several, several[:1])


def _versions() -> dict[str, str]:
    found = {str(each.name).lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {name: version for name, version in sorted(found.items()) if _PACKAGES.fullmatch(name)}


def _installation() -> str:
    versions = _versions()
    for stem in ("cupy", "nvidia-cudnn-cu", "nvidia-nccl-cu"):
        if len(builds := [name for name in versions if name.startswith(stem)]) > 1:
            raise RuntimeError(f"{' and '.join(builds)} overwrite each other. Uninstall both, then install one.")
    listed = {"mirrored": __version__, "Python": platform.python_version(), **versions}
    return ", ".join(f"{name} {version}" for name, version in listed.items())


def _driver() -> str:
    if (version := cards.driver_version()) is None:
        return "none, so models run on the CPU"
    if advice := cards.installation_advice():
        raise RuntimeError(advice)
    gpus, wanted = discovery.list_devices("gpu"), int(_versions().get("cuda-bindings", "0").split(".")[0])
    if wanted > version // 1000 or (wanted >= 13 and any(gpu.capability < (7, 5) for gpu in gpus)):
        raise RuntimeError(f"The libraries for CUDA {wanted} are too new for this driver or card. Use '.[cuda12]'.")
    found = ", ".join(f"{gpu.name} ({gpu.model})" for gpu in gpus) or "no visible GPU"
    return f"CUDA {version // 1000}.{version % 1000 // 10}, with {found}"


def _copy(source: Device, target: Device) -> str:
    if links.topology([source, target]).links[0][1] == links.NO_ACCESS:
        return "no peer access, so data go through host memory"
    if failure := api_of(source).connect(source, target):
        raise RuntimeError(
            f"Peer copies do not work ({failure}), so training sends these two cards' data through host memory. "
            "The usual cause is the IOMMU or PCIe ACS, which can be turned off in the machine's firmware."
        )
    return "random bytes arrived intact both ways"


def _agreement(devices: Sequence[Device], reference: Sequence[Device]) -> str:
    difference = np.abs(_trained_weights(devices) - _trained_weights(reference)).max()
    if not difference <= _TOLERANCE:
        raise RuntimeError(f"The weights differ by {difference:.1e}, where {_TOLERANCE:.0e} is allowed.")
    return f"the weights agree to {difference:.1e}"


def _trained_weights(devices: Sequence[Device]) -> Array:
    config.set_tf32(False)
    seeds.set_random_seed(0)
    rng = np.random.default_rng(0)
    with MirroredStrategy(devices):
        stack = [layers.Conv2D(8, 3, activation="tanh"), layers.BatchNormalization(), layers.Flatten(), layers.Dense(3)]
        model = Sequential([layers.Input((6, 6, 8)), *stack])
        model.compile("sgd", "mse")
        model.fit(rng.normal(size=(64, 6, 6, 8)), rng.normal(size=(64, 3)), batch_size=16, epochs=2, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])
