"""The warning that a fit is slower than on one device. Fake cards take as long as the test says."""

from types import SimpleNamespace

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers
from mirrored.callbacks import LambdaCallback
from mirrored.devices import interconnect
from mirrored.training.loop import slowdown

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def fit(machine, monkeypatch):
    """Each step takes `seconds`, over links that need about 0.1 s for the gradients."""
    machine(2)
    monkeypatch.setitem(interconnect.PCIE, 3, interconnect.LinkModel(1e6, 1e-5))
    clock = [1.0]
    monkeypatch.setattr(slowdown, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    model = mirrored.Sequential([mirrored.Input((160,)), layers.Dense(160)])
    model.compile("sgd", "mse")

    def run(devices, seconds, steps=20):
        tick = LambdaCallback(on_train_batch_end=lambda *_: clock.__setitem__(0, clock[0] + seconds))
        x = np.zeros((512, 160), "float32")
        with MirroredStrategy(devices):
            model.fit(x, x, 512, epochs=steps, verbose=0, callbacks=[tick])

    return run


def test_a_fit_that_waits_for_its_exchange_is_told_once(fit):
    with pytest.warns(UserWarning, match="slower than on one") as caught:
        fit([0, 1], 0.12, steps=40)
    (message,) = (str(each.message) for each in caught)
    for part in ("512 rows takes 120 ms (measured)", "ms (estimated)", "a larger batch", "mirrored.scaling"):
        assert part in message
    fit([0, 1], 0.12)


@pytest.mark.parametrize(("devices", "steps"), [([0, 1], 10), ([0, 0], 20), ([0], 20), (["cpu", "cpu"], 20)])
def test_short_fits_and_replicas_that_take_turns_are_not_judged(fit, monkeypatch, devices, steps):
    monkeypatch.setattr(slowdown, "simulate", lambda *_: pytest.fail("judged"))
    fit(devices, 0.12, steps)


def test_a_fit_that_hardly_waits_compiles_nothing_more(fit, monkeypatch):
    monkeypatch.setattr("mirrored.runtime.function.Function.program_for", lambda *_: pytest.fail("compiled"))
    fit([0, 1], 5)
