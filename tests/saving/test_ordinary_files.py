"""Files from other systems, with other policies, or in memory."""

import gzip
import io
import json
import zipfile

import h5py
import numpy as np
import pytest

from mirrored import Input, Model, Sequential, layers, load_model

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def model(rng):
    model = Sequential([Input((2, 3)), layers.LSTM(3), Sequential([layers.Dense(3), layers.Dense(3)])])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for variable in model.optimizer.variables[2:]:
        variable.assign(rng.random(variable.shape))
    return model


def state(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


def rewrite(path, weights=lambda group: group, config=lambda text: text):
    """Make our archive into one of Keras's, with other names for its groups or with another config."""
    with zipfile.ZipFile(path) as archive:
        text, ours, theirs = archive.read("config.json").decode(), archive.read("model.weights.h5"), io.BytesIO()
    with h5py.File(io.BytesIO(ours)) as source, h5py.File(theirs, "w") as target:
        names = []
        source.visit_links(names.append)
        for name in names:
            if name.endswith("/vars") and not name.startswith("__mirrored__"):
                source.copy(name, target, f"{weights(name.removesuffix('/vars'))}/vars")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "3.1.0"}))
        archive.writestr("config.json", config(text))
        archive.writestr("model.weights.h5", theirs.getvalue())
    path.with_name("m.weights.h5").write_bytes(theirs.getvalue())


def test_files_from_windows(model, tmp_path):
    model.save(path := tmp_path / "m.keras")
    rewrite(path, weights=lambda group: group.replace("/", "\\"))
    expected, loaded = state(model), load_model(path)
    np.testing.assert_equal(state(loaded), expected)
    loaded.set_weights([0 * weight for weight in loaded.get_weights()])
    loaded.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_equal(state(loaded), expected)


@pytest.mark.parametrize("policy", ["float16", "bfloat16"])
def test_plain_half_precision_policies(policy, model, tmp_path, rng):
    model.save(path := tmp_path / "m.keras", include_optimizer=False)
    rewrite(path, config=lambda text: text.replace('"float32"', f'"{policy}"'))
    x = rng.normal(size=(4, 2, 3))
    y = load_model(path).predict(x, verbose=0)
    np.testing.assert_allclose(np.float32(y), model(x), atol=0.03)
    assert load_model(path)(x).dtype == policy


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_open_files(name, model, tmp_path):
    model.save(path := tmp_path / name)
    with gzip.open(tmp_path / "m.gz", "wb") as file:
        file.write(path.read_bytes())
    with path.open("rb") as plain, gzip.open(tmp_path / "m.gz") as packed:
        for source in (io.BytesIO(path.read_bytes()), plain, packed):
            np.testing.assert_equal(state(load_model(source)), state(model))
            assert not source.closed


def test_saving_to_memory(model):
    whole, weights = io.BytesIO(), io.BytesIO()
    model.save(whole)
    model.save_weights(weights)
    loaded = load_model(whole)
    loaded.set_weights([0 * weight for weight in loaded.get_weights()])
    loaded.load_weights(weights)
    np.testing.assert_equal(state(loaded), state(model))
    with h5py.File(io.BytesIO(), "w") as file:
        model.save(file)
        np.testing.assert_equal(state(load_model(file)), state(model))


def test_what_is_no_model_file_is_named(model):
    with pytest.raises(TypeError, match="BytesIO"):
        load_model(b"PK")
    with pytest.raises(TypeError, match="binary mode"):
        load_model(io.StringIO())
    with pytest.raises(ValueError, match=r"Cannot load the BytesIO: .*starts with b'<html>'"):
        load_model(io.BytesIO(b"<html>"))
    with pytest.raises(ValueError, match="it is empty"):
        load_model(io.BytesIO())
    with h5py.File(prefixed := io.BytesIO(), "w", userblock_size=1024):
        pass
    with pytest.raises(ValueError, match="it has a user block"):
        load_model(prefixed)
    with pytest.raises(ValueError, match="must start at 0"):
        (used := io.BytesIO()).write(b"notes"), model.save(used)
    assert used.getvalue() == b"notes"


def branches(*names):
    x = Input((3,))
    return Model(x, [layers.Dense(3, name=name)(x) for name in names])


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_named_layers_that_changed_places_go_by_name(name, tmp_path):
    (source := branches("mean", "spread")).save(tmp_path / name)
    (model := branches("spread", "mean")).load_weights(tmp_path / name)
    for key in ("mean", "spread"):
        np.testing.assert_equal(model.get_layer(key).get_weights(), source.get_layer(key).get_weights())


@pytest.mark.parametrize("names", [[".", ".."], ["model_weights", "top_level_model_weights"], ["a\0b", "a\0c"]])
def test_awkward_names_survive_or_are_refused(names, tmp_path):
    model = branches(*names)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for path in (tmp_path / "m.keras", tmp_path / "m.h5"):
        if "\0" in names[0] and path.suffix == ".h5":
            with pytest.raises(ValueError, match=r"'a\\x00b'.*NUL"):
                model.save(path)
            assert not path.exists()
        else:
            model.save(path)
            np.testing.assert_equal(state(load_model(path)), state(model))


def nested(depth):
    model = layers.Dense(2)
    for _ in range(depth):
        model = Sequential([model])
    model(np.ones((1, 2)))
    return model


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_deeply_nested_model_loads(name, tmp_path):
    (model := nested(40)).save(tmp_path / name)
    np.testing.assert_equal(load_model(tmp_path / name).get_weights(), model.get_weights())


def test_save_says_if_a_model_is_nested_too_deep_to_load(tmp_path):
    with pytest.warns(UserWarning, match="nested more than 200"):
        nested(70).save(tmp_path / "m.keras")
