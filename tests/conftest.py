import os

import numpy as np
import pytest

from mirrored import config, seeds
from mirrored.devices.discovery import list_devices

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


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
    mixed_precision.set_global_policy("float32")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once on each back end. Pass it to `tests.helpers.replicas` or `compiled`."""
    return request.param
