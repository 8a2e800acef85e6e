"""Models that release 0.1.0 pickled open whole. A pickle names private classes and attributes, so renames show here."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mirrored
from tests.released.files.make_pickles import state_of

FILES = Path(__file__).with_name("files")
TOLERANCES = {"functional": 1e-5, "lstm": 1e-5, "mixed_float16": 2e-3}  # the last is two steps of float16 near 1


@pytest.fixture(params=TOLERANCES)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


@pytest.fixture
def recorded(name):
    with np.load(FILES / f"{name}.npz") as arrays:
        return dict(arrays)


def test_it_has_its_state_and_predicts(name, model, recorded):
    state = [array for key, array in recorded.items() if key.startswith("arr_")]
    for now, before in zip(state_of(model), state, strict=True):
        assert_array_equal(now, before)
    assert_allclose(model.predict(recorded["x"], verbose=0), recorded["predictions"], atol=TOLERANCES[name])
    assert model.layers[-2].compute_dtype == ("float16" if name == "mixed_float16" else "float32")


@pytest.mark.parametrize("replicas", [1, 2])
def test_it_trains_on_as_it_would_have(name, model, recorded, replicas):
    with mirrored.MirroredStrategy(["cpu"] * replicas):
        logs = model.fit(recorded["x"], recorded["y"], batch_size=4, shuffle=False, verbose=0).history
    assert list(logs) == recorded["logs"].tolist()
    assert_allclose(logs["loss"], recorded["later_loss"], atol=TOLERANCES[name])
    assert_allclose(model.predict(recorded["x"], verbose=0), recorded["later_predictions"], atol=TOLERANCES[name])


def test_it_can_be_saved_and_pickled_again(name, model, recorded, tmp_path):
    model.save(tmp_path / "model.keras")
    for copy in mirrored.load_model(tmp_path / "model.keras"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.predict(recorded["x"], verbose=0), recorded["predictions"], atol=TOLERANCES[name])
