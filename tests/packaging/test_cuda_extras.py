"""A CUDA extra brings all that the GPU path needs, as far as a machine with no driver can tell.

The tox environments that install one name its major version in MIRRORED_TEST_CUDA.
"""

import importlib
import operator
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from mirrored.devices import cards

MAJOR = os.environ.get("MIRRORED_TEST_CUDA")
ROOT = Path(__file__).parents[2]
LOAD = """
import ctypes, importlib, pathlib, pkgutil
import mirrored.backends.cuda as package

for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")
package.nccl.library()
package.nvrtc.compile_all([package.handwritten.bytes_source()], (9, 0))
package.cudnn.version()
maps = pathlib.Path("/proc/self/maps")
(cudnn,) = {pathlib.Path(word) for word in maps.read_text().split() if word.endswith("/libcudnn.so.9")}
for part in cudnn.parent.glob("libcudnn_*"):  # which cuDNN loads once it has a card
    ctypes.CDLL(part)
print(maps.read_text())
"""

pytestmark = pytest.mark.skipif(not MAJOR or sys.platform != "linux", reason="run by `tox -e cuda12` and `cuda13`")


def python(*arguments, cache):
    environment = os.environ | {"MIRRORED_CACHE": str(cache)}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_every_library_is_loaded_from_the_extra_and_none_from_a_toolkit(tmp_path):
    maps = python("-c", LOAD, cache=tmp_path).stdout
    loaded = {Path(path) for path in re.findall(r"/\S*/lib(?:cublas|cudart|cudnn|nccl|nvrtc|nvJit)\S*", maps)}
    wanted = {f"lib{name}.so.{MAJOR}" for name in ("cublasLt", "cudart", "nvrtc")} | {
        "libcudnn_cnn.so.9",
        "libnccl.so.2",
    }
    assert wanted <= {path.name for path in loaded}
    # Not just any wheel will do, for CuPy's extra brings some of the same.
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][f"cuda{MAJOR}"]
    brought = {Path(file.locate()).resolve() for line in extra for file in metadata.files(re.match(r"[\w-]+", line)[0])}
    assert loaded - brought == set()


def test_a_cudnn_on_the_search_path_does_not_displace_the_extras(tmp_path, monkeypatch):
    """These are no libraries at all, so loading any of them would fail."""
    for part in ("", "_graph", "_ops", "_cnn", "_heuristic"):
        (tmp_path / f"libcudnn{part}.so.9").write_bytes(bytes(4096))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    code = "import ctypes, os; from mirrored.backends.cuda import cudnn; ctypes.CDLL('libcudnn_heuristic.so.9');"
    version, path = python(
        "-c", code + "print(cudnn.version(), os.environ['LD_LIBRARY_PATH'])", cache=tmp_path
    ).stdout.split()
    major, minor, patch = map(int, metadata.version(f"nvidia-cudnn-cu{MAJOR}").split(".")[:3])
    assert (int(version), path) == (10000 * major + 100 * minor + patch, str(tmp_path))


@pytest.mark.parametrize(
    ("file", "alias", "library"),
    [
        ("backends/cuda/cublas.py", "api", "nvmath.bindings.cublasLt"),
        ("backends/cuda/cudnn.py", "api", "cudnn"),
        ("backends/cuda/nccl.py", "_nccl", "nccl.bindings.nccl"),
        ("devices/nvml.py", "library", "pynvml"),
    ],
)
def test_the_names_that_we_use_exist(file, alias, library):
    importlib.import_module("mirrored.backends.cuda.cudnn")  # which loads what its bindings need
    module = importlib.import_module(library)
    chains = set(re.findall(rf"\b{alias}\.([\w.]+)", (ROOT / "mirrored" / file).read_text()))
    assert chains
    for chain in chains:
        operator.attrgetter(chain)(module)


def test_it_is_harmless_with_no_driver(tmp_path):
    if cards.driver_version() is not None:
        pytest.skip("this machine has a driver")
    trained = python("-W", "error", "-c", "import cupy, tests.devices.workloads as w; w.fitted()", cache=tmp_path)
    doctor = python("-W", "error", "-m", "mirrored", "doctor", cache=tmp_path)
    assert trained.stderr == doctor.stderr == ""
    assert f"cuda-bindings {MAJOR}." in doctor.stdout
    assert "Driver: none, so models run on the CPU" in doctor.stdout
