import numpy as np
import pytest

from mirrored import Input, Sequential, initializers, layers, load_model


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_loading_runs_no_initializer(name, tmp_path, monkeypatch):
    model = Sequential([Input((3, 2)), layers.LSTM(2), layers.Dense(2)])
    model.save(tmp_path / name)
    for cls in (initializers.VarianceScaling, initializers.Orthogonal):
        monkeypatch.setattr(cls, "_values", None)
    np.testing.assert_equal(load_model(tmp_path / name).get_weights(), model.get_weights())
