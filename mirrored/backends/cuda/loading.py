"""Loading cuDNN from the extra's wheel, whatever other copies the machine has."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

_SEARCH_PATH = "LD_LIBRARY_PATH"


def cudnn_frontend() -> Any:
    """Import and return the module `cudnn`. With no wheel installed, it uses the system's library."""
    # cuDNN looks for these by bare name, which finds a wheel's copy only once that is loaded.
    runtime, _, _, library = map(load_nvidia_dynamic_lib, ("cudart", "nvrtc", "cublasLt", "cudnn"))
    if runtime.abs_path:  # or else a system's CUDA 12 would be taken in place of the extra's 13
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime.abs_path)
    with _preferring(Path(library.abs_path).parent) if library.abs_path else nullcontext():
        import cudnn
    return cudnn


@contextmanager
def _preferring(folder: Path) -> Iterator[None]:
    """Hide LD_LIBRARY_PATH if it has another cuDNN. The module looks there first, whatever is loaded already."""
    if not _has_rival(folder):
        yield
        return
    _load_parts(folder)
    search_path = os.environ.pop(_SEARCH_PATH)
    try:
        yield
    finally:
        os.environ[_SEARCH_PATH] = search_path


def _has_rival(folder: Path) -> bool:
    """Whether the first cuDNN on the search path is in another folder."""
    searched = (Path(each) for each in os.environ.get(_SEARCH_PATH, "").split(os.pathsep) if each)
    first = next((each for each in searched if any(each.glob("libcudnn.so*"))), folder)
    return not first.samefile(folder)


def _load_parts(folder: Path) -> None:
    """Load cuDNN's sub-libraries from this folder. They find each other by bare name, and releases do not mix."""
    needed_by_others = [folder / f"libcudnn_{name}.so.9" for name in ("graph", "ops")]
    for part in (*needed_by_others, *sorted(folder.glob("libcudnn_*.so.9"))):
        ctypes.CDLL(str(part))
