import os
import signal

import numpy as np
import pytest

from mirrored import config, seeds
from mirrored.compiler import pipeline
from mirrored.compiler.verifier import verify
from mirrored.devices.discovery import list_devices
from tests import fake_driver

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pipeline.observers.append(verify)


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


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(4)` puts the real CUDA back end on four fake cards, and returns their record. A race fails the test."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("MIRRORED_LOCKS", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "MIRRORED_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    installed = []

    def install(*args, **kwargs):
        installed.append(fake_driver.install(*args, **kwargs, patch=monkeypatch.setattr))
        return installed[-1]

    yield install
    assert not [race for each in installed if not each.is_faulty for race in each.races]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once on each back end. Pass it to `tests.helpers.replicas` or `compiled`."""
    return request.param
