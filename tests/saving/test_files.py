from pathlib import Path

import h5py
import numpy as np
import pytest

from mirrored import layers, mixed_precision
from mirrored.layers import Dense, Input
from mirrored.models import Model, Sequential, load_model
from mirrored.saving import legacy

FILES = Path(__file__).with_name("files")
KERNEL = "model_weights/d/d/kernel"


@pytest.fixture
def path(tmp_path):
    Sequential([Input((3,)), Dense(2, name="d")]).save(tmp_path / "m.h5")
    return tmp_path / "m.h5"


def test_format_1_opens_whole():
    model, expected = load_model(FILES / "format_1.h5"), np.load(FILES / "format_1.npz")
    state = model.weights + model.optimizer.variables
    assert len(state) == len(expected) - 2
    assert int(model.optimizer.variables[0]) == 3
    for i, variable in enumerate(state):
        np.testing.assert_array_equal(variable.numpy(), expected[f"arr_{i}"])
    np.testing.assert_allclose(model(expected["x"]), expected["predictions"], atol=1e-6)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_training_goes_on_as_if_unbroken(policy, path, rng):
    mixed_precision.set_global_policy(policy)
    x, y = rng.normal(size=(2, 8, 3)).astype("float32")
    model = Sequential([Input((3,)), Dense(4), layers.Dropout(0.5), layers.BatchNormalization(), Dense(3)])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    model.save(path)
    mixed_precision.set_global_policy("float32")
    states = []
    for each in (model, load_model(path)):
        each.fit(x, y, batch_size=2, shuffle=False, verbose=0)
        states.append([v.numpy() for v in each.weights + each.optimizer.loss_scale_variables])
    np.testing.assert_equal(*states)


class Tower(Model):
    def __init__(self, body):
        super().__init__()
        self.body, self.attention = body, layers.MultiHeadAttention(2, 2)

    def build(self, input_shape):
        self.gain = self.add_weight(input_shape[-1:], "random_normal")

    def call(self, x):
        return self.attention(self.body(x * self.gain), x)


def test_a_subclass_with_frozen_parts(path, rng):
    model, x = Tower(Sequential([Dense(3), Dense(3)])), rng.normal(size=(2, 4, 3))
    expected = model(x)
    model.attention.key_dense.trainable = False
    model.save(path)
    with pytest.raises(ValueError, match=r"m\.h5.*'Tower'.*custom_objects"):
        load_model(path)
    loaded = load_model(path, {"Tower": Tower})
    np.testing.assert_array_equal(loaded(x), expected)
    assert len(loaded.non_trainable_weights) == 2


def test_a_failed_save_leaves_the_old_file_alone(path, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(legacy, "_write_arrays", full_disk)
    with pytest.raises(OSError, match="No space"):
        load_model(path).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda f: f.update({KERNEL: h5py.SoftLink("/model_weights/d/d/bias")}), "is a link"),
        (lambda f: f.update({KERNEL: h5py.ExternalLink("other.h5", "/x")}), "is a link"),
        (lambda f: f.create_dataset(KERNEL, (3, 2), "f4", external=[("other.bin", 0, 24)]), "another file"),
        (lambda f: f.create_dataset(KERNEL, (10**6, 10**6), "f4", chunks=True), "declares"),
        (lambda f: f.create_dataset(KERNEL, data=np.ones((2, 3))), "needs arrays of shapes"),
        (lambda f: f.create_dataset(KERNEL, data=np.ones(1)), "no array so large"),
        (lambda f: f.attrs.update(mirrored_format_version=2), "Upgrade"),
        (lambda f: None, "is missing"),
    ],
)
def test_bad_files_are_refused(path, replace, message):
    with h5py.File(path, "r+") as file:
        del file[KERNEL]
        replace(file)
    with pytest.raises(ValueError, match=rf"m\.h5.*{message}"):
        load_model(path)


def test_cut_off_files_and_other_formats_are_refused(path):
    with pytest.raises(ValueError, match="not supported"):
        load_model(path).save(path.with_suffix(".keras"))
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"m\.h5.*truncated"):
        load_model(path)
