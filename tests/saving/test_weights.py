import h5py
import numpy as np
import pytest

from mirrored import layers
from mirrored.layers import Dense, Input
from mirrored.models import Model, Sequential


@pytest.fixture(params=["m.h5", "m.keras", "m.weights.h5", "alone.h5"])
def path(request, tmp_path):
    return tmp_path / request.param


def save(model, path):
    (model.save if path.name in ("m.h5", "m.keras") else model.save_weights)(path)
    return model


def stack(last=2):
    model = Sequential([Input((3,)), Dense(3, name="a"), layers.BatchNormalization(name="b"), Dense(last, name="c")])
    model.set_weights([np.random.default_rng().normal(size=w.shape) for w in model.weights])
    return model


def wrapped(model):
    x = Input((3,))
    return Model(x, model(x))


def test_a_load_that_fails_changes_no_weight(path):
    save(stack(last=5), path)
    before = (model := stack()).get_weights()
    with pytest.raises(ValueError, match=r"'c'.*\(3, 2\).*\(3, 5\)"):
        model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), before)


def test_damage_in_the_last_array_changes_no_weight(tmp_path):
    save(stack(), path := tmp_path / "m.weights.h5")
    with h5py.File(path, "r+") as file:
        del file["layers/dense_1/vars/1"]
        packed = file.create_dataset("layers/dense_1/vars/1", data=np.ones(2, "f4"), compression="gzip")
        offset = packed.id.get_chunk_info(0).byte_offset
    (model := stack()).load_weights(path)
    np.testing.assert_array_equal(model.get_weights()[-1], 1)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"rubbish")
    before = (model := stack()).get_weights()
    with pytest.raises(ValueError, match="Cannot load"):
        model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), before)


def test_skip_mismatch(path):
    source, model = save(stack(last=5), path), stack()
    expected = source.get_weights()[:-2] + model.get_weights()[-2:]
    with pytest.warns(UserWarning, match="Skipped"):
        model.load_weights(path, skip_mismatch=True)
    np.testing.assert_equal(model.get_weights(), expected)


def test_by_name(tmp_path):
    source, model = save(stack(), tmp_path / "m.h5"), Sequential([Input((3,)), Dense(2, name="c")])
    with pytest.raises(ValueError, match=r"1 layers with weights.*has 3.*by_name"):
        model.load_weights(tmp_path / "m.h5")
    model.load_weights(tmp_path / "m.h5", by_name=True)
    np.testing.assert_equal(model.get_weights(), source.get_weights()[-2:])


def test_a_file_with_more_layers_is_refused(path):
    save(stack(), path)
    with pytest.raises(ValueError, match=r"file has"):
        Sequential([Input((3,)), Dense(3)]).load_weights(path)


def test_the_file_of_a_wrapper_loads_into_the_plain_model(path):
    source = save(wrapped(stack()), path)
    (model := stack()).load_weights(path)
    np.testing.assert_equal(model.get_weights(), source.get_weights())


def test_what_is_frozen_does_not_matter(path):
    source, model = wrapped(stack(last=3)), wrapped(stack(last=3))
    source.layers[1].layers[0].trainable = False
    save(source, path)
    model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), source.get_weights())


def test_an_optimizer_that_is_not_built_is_left_alone(tmp_path, rng):
    source, model = stack(), stack()
    source.compile("adam", "mse")
    source.optimizer.build(source.trainable_variables)
    source.optimizer.learning_rate = 0.5
    model.compile("adam", "mse")
    save(source, tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match=r"optimizer\.build"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert float(model.optimizer.learning_rate) == pytest.approx(1e-3)
