"""Checks of what is installed, and the facts about a machine that a bug report needs."""

import contextlib
import os
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from mirrored.devices import cards, discovery, links
from mirrored.version import __version__

_PACKAGES = re.compile(
    r"numpy|h5py|(mpi|nccl)4py|cuda-bindings|cupy.*|nvmath-python|nvidia-(cublas|cuda-nvrtc|cudnn|ml-py|nccl).*"
)
_LIBRARY_FILE = re.compile(r"/.*/lib(?:cuda|cudart|cublasLt|cudnn|nvrtc|nccl)\.so[.\d]*$", re.MULTILINE)
_VARIABLES = re.compile(r"(CUDA|CUDNN|NCCL|MIRRORED)_\w+|LD_LIBRARY_PATH")


@cache
def _versions() -> dict[str, str]:
    found = {str(each.name).lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {name: version for name, version in sorted(found.items()) if _PACKAGES.fullmatch(name)}


def _all_versions() -> dict[str, str]:
    return {"mirrored": __version__, "Python": platform.python_version(), **_versions()}


def packages() -> str:
    for stem in ("cupy", "nvidia-cudnn-cu", "nvidia-nccl-cu"):
        if len(builds := [name for name in _versions() if name.startswith(stem)]) > 1:
            raise RuntimeError(f"{' and '.join(builds)} overwrite each other. Uninstall both, then install one.")
    return ", ".join(f"{name} {version}" for name, version in _all_versions().items())


def driver() -> str:
    if (version := cards.driver_version()) is None:
        return "none, so models run on the CPU"
    if advice := cards.installation_advice():
        raise RuntimeError(advice)
    gpus, wanted = discovery.list_devices("gpu"), int(_versions().get("cuda-bindings", "0").split(".")[0])
    if wanted > version // 1000 or (wanted >= 13 and any(gpu.capability < (7, 5) for gpu in gpus)):
        raise RuntimeError(f"The libraries for CUDA {wanted} are too new for this driver or card. Use '.[cuda12]'.")
    found = ", ".join(f"{gpu.name} ({gpu.model})" for gpu in gpus) or "no visible GPU"
    return f"CUDA {version // 1000}.{version % 1000 // 10}, with {found}"


def libraries() -> str:
    """Check the versions that the loaded libraries report, which need not be those that pip installed."""
    from mirrored.backends.cuda import libraries, support

    releases = [(library.NAME, library.version()) for library in (libraries.cublas(), libraries.cudnn())]
    faults = (support.release_fault(gpu, *each) for each in releases for gpu in discovery.list_devices("gpu"))
    names = " and ".join(support.release_name(*each) for each in releases)
    found = "\n  ".join([names, *_library_files()])
    if known := " ".join(dict.fromkeys(filter(None, faults))):
        raise RuntimeError(f"{known} Loaded: {found}")
    return found


def _library_files() -> list[str]:
    """The paths of the NVIDIA libraries that this process has loaded. Empty on systems other than Linux."""
    try:
        return sorted(set(_LIBRARY_FILE.findall(Path("/proc/self/maps").read_text(errors="replace"))))
    except OSError:
        return []


def facts() -> dict[str, Any]:
    found = {
        "platform": platform.platform(),
        "versions": _all_versions(),
        "environment": {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)},
        "library_files": _library_files(),
    }
    with contextlib.suppress(RuntimeError, ValueError):  # the check of the driver says what is wrong
        found |= _facts_of_the_cards()
    return found


def _facts_of_the_cards() -> dict[str, Any]:
    gpus, traits = discovery.list_devices("gpu"), ("name", "model", "capability", "memory_total")
    return {
        "driver": cards.driver_version(),
        "gpus": [{trait: getattr(gpu, trait) for trait in traits} for gpu in gpus],
        "links": links.topology(gpus).links,
    }
