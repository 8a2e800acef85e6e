import functools
import os
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mirrored import config, seeds
from mirrored.compiler import pipeline
from mirrored.compiler.verifier import verify
from mirrored.devices.discovery import list_devices
from tests import fake_driver
from tests.disguise import Disguise

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pipeline.observers.append(verify)


def pytest_addoption(parser):
    add = parser.getgroup("mirrored", "how the tests that are marked `gpu` see the first card").addoption
    add("--contexts", type=int, default=1, metavar="N", help="as N cards, each a CUDA context of its own")
    add("--peer-links", action="store_true", help="with peer access between those")
    add("--capability", metavar="X.Y", help="as a card of this compute capability")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not list_devices("gpu"):
        pytest.skip("no usable GPU")


@pytest.fixture(autouse=True)
def _known_settings():
    """Strict float32, so that the same tolerances hold on both back ends."""
    from mirrored import mixed_precision

    seeds.set_random_seed(0)
    config.set_tf32(False)
    config.set_autotune(False)
    config.set_image_data_format("channels_last")
    mixed_precision.set_global_policy("float32")


_shared_disguise = functools.cache(Disguise)


@pytest.fixture(autouse=True)
def _disguise_from_the_command_line(request):
    count, linked, capability = map(request.config.getoption, ("contexts", "peer_links", "capability"))
    if not request.node.get_closest_marker("gpu") or (count == 1 and not capability):
        return
    if request.path.parent.name in ("cluster", "experiments", "manual") or request.path.name == "test_other_cards.py":
        pytest.skip("it starts other processes, or has a disguise of its own")
    capability = capability and tuple(map(int, capability.split(".")))
    _shared_disguise(count, linked, capability).wear(request.getfixturevalue("monkeypatch"))


@pytest.fixture(scope="session", autouse=True)
def _own_locks(tmp_path_factory):
    """Tests that run side by side must not see each other's claims on a real card, which they would warn of."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRRORED_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(4)` puts the real CUDA back end on four fake cards, and returns their record. A race fails the test."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("MIRRORED_LOCKS", str(tmp_path))
    monkeypatch.setenv("MIRRORED_CACHE", str(tmp_path / "cache"))
    for name in ("CUDA_VISIBLE_DEVICES", "MIRRORED_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    installed = []

    def install(*args, **kwargs):
        installed.append(fake_driver.install(*args, **kwargs, patch=monkeypatch.setattr))
        return installed[-1]

    yield install
    assert not [race for each in installed if not each.is_faulty for race in each.races]


@pytest.fixture
def with_nccl(machine, monkeypatch):
    """As `machine`, but gives the fake NCCL."""

    def install(count, **traits):
        from tests.fake_driver.nccl import LocalNccl

        library = LocalNccl(machine(count, computes=True, **traits))
        monkeypatch.setitem(sys.modules, "nccl.bindings", SimpleNamespace(nccl=library))
        monkeypatch.setattr("os.environ", dict(os.environ))  # NCCL is configured through it
        return library

    return install


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once on each back end. Pass it to `tests.helpers.replicas` or `compiled`."""
    return request.param
