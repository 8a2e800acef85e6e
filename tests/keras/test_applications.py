"""Keras's own convnets, with random weights, load, predict alike and fine-tune."""

import numpy as np
import pytest

import mirrored
from tests.helpers import replicas
from tests.keras.quick import keras_on_numpy

keras = keras_on_numpy()

SIZES = {"MobileNetV2": 32, "ResNet50": 32, "Xception": 71}


def drawn_by_numpy(monkeypatch, rng):
    """JAX would compile each draw of each shape, which takes most of a minute."""

    def draw(self, shape, dtype=None):
        fan_in = np.prod(shape[:2] if len(shape) == 4 and shape[-1] == 1 else shape[:-1])
        return rng.standard_normal(shape, "float32") * np.float32(fan_in**-0.5)

    monkeypatch.setattr(keras.initializers.VarianceScaling, "__call__", draw)
    monkeypatch.setattr(keras.initializers.Zeros, "__call__", lambda self, shape, dtype=None: np.zeros(shape, dtype))
    monkeypatch.setattr(keras.initializers.Ones, "__call__", lambda self, shape, dtype=None: np.ones(shape, dtype))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "suffix", "kind"),
    [
        ("MobileNetV2", ".h5", "cpu"),
        pytest.param("MobileNetV2", ".keras", "gpu", marks=pytest.mark.gpu),
        pytest.param("ResNet50", ".h5", "gpu", marks=pytest.mark.gpu),
        pytest.param("Xception", ".keras", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_application(name, suffix, kind, tmp_path, rng, monkeypatch):
    drawn_by_numpy(monkeypatch, rng)
    shape, narrow = (SIZES[name], SIZES[name], 3), {"alpha": 0.35} if name == "MobileNetV2" else {}
    theirs = getattr(keras.applications, name)(
        weights=None, input_shape=shape, classes=5, classifier_activation=None, **narrow
    )
    theirs.save(path := str(tmp_path / f"m{suffix}"))
    x, y = rng.normal(size=(4, *shape)).astype("float32"), np.arange(4)
    expected = theirs.predict(x, verbose=0)
    assert np.ptp(expected, axis=0).max() > 0.01 * abs(expected).max(), "the signal died on its way through"
    with replicas(kind, 2 if kind == "gpu" else 1):
        model = mirrored.load_model(path)
        np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4 * abs(expected).max())
        # As is usual in fine-tuning, the statistics stay: those of four rows would make the loss jump about.
        for layer in model.layers:
            layer.trainable = not isinstance(layer, mirrored.layers.BatchNormalization)
        optimizer = mirrored.optimizers.SGD(2e-3, global_clipnorm=1)
        model.compile(optimizer, mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
        losses = model.fit(x, y, epochs=4, verbose=0).history["loss"]
    assert (np.diff(losses) < 0).all()
