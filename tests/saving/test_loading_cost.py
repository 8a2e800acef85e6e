import json
import re
import tracemalloc

import h5py
import numpy as np
import pytest

from mirrored import Input, Model, Sequential, initializers, layers, load_model, metrics, ops
from tests.saving import keras2_files as files


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_loading_runs_no_initializer(name, tmp_path, monkeypatch):
    model = Sequential([Input((3, 2)), layers.LSTM(2), layers.Dense(2)])
    model.save(tmp_path / name)
    for cls in (initializers.VarianceScaling, initializers.Orthogonal):
        monkeypatch.setattr(cls, "_values", None)
    np.testing.assert_equal(load_model(tmp_path / name).get_weights(), model.get_weights())


SIZE = 77  # in each of these models, it is replaced by a huge number


def peak_bytes(load):
    tracemalloc.start()
    try:
        load()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def inflated(path, function, shape, **options):
    x = Input(batch_shape=shape)
    model = Model(x, function(x), name="m")
    model.compile("sgd", "mse", **options)
    model.save(path)
    with h5py.File(path, "r+") as file:
        for key in ("model_config", "training_config"):
            file.attrs[key] = re.sub(rf"(?<=[ \[]){SIZE}\b", "10000000", file.attrs[key])
    return path


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layers.Resizing(SIZE, 5)(x),
        lambda x: layers.Resizing(5, 5, antialias=True)(x),
        lambda x: layers.Resizing(SIZE, 5, "nearest")(x),
        lambda x: layers.CenterCrop(SIZE, 5)(x),
        lambda x: layers.UpSampling2D((SIZE, 1), interpolation="bilinear")(x),
        lambda x: layers.AveragePooling2D((SIZE, 1), padding="same")(x),
        lambda x: layers.CategoryEncoding(SIZE)(x[:, 0, 0]),
        lambda x: layers.LSTM(2, unroll=True)(x[:, :, 0]),
        lambda x: ops.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "reflect"),
        lambda x: ops.diagonal(x, 0, 1, 2),
        lambda x: ops.image.extract_patches(x, 2, 1),
    ],
)
def test_sizes_in_a_config_cost_no_memory(function, tmp_path):
    path = inflated(tmp_path / "m.h5", function, (None, SIZE, 4, 1))
    assert peak_bytes(lambda: load_model(path)) < 10_000_000


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: ops.unstack(x)[0], {}, "100,000 parts"),
        (lambda x: layers.GRU(2, stateful=True)(x), {}, "100,000 rows"),
        (lambda x: layers.IntegerLookup(num_oov_indices=SIZE, vocabulary=[1])(x), {}, "1,000,000 buckets"),
        (lambda x: layers.Dense(2)(x), {"metrics": [metrics.MeanIoU(SIZE)]}, "1,000,000 classes"),
    ],
)
def test_sizes_that_would_cost_memory_are_refused(function, options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        load_model(inflated(tmp_path / "m.h5", function, (SIZE, 2, 2), **options))


def places(value):
    """Each container in a config, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def ours(path, rng):
    y = x = Input((4, 4, 1))
    for layer in (layers.Resizing(3, 3), layers.Conv2D(2, 2), layers.Reshape((4, 2)), layers.GRU(2)):
        y = layer(y)
    model = Model(x, Sequential([layers.Dense(2)])(y)[:, ::-1] * 2)
    model.compile("adam", "mse", metrics=[metrics.AUC()])
    model.save(path)


def from_keras_2(path, rng):
    node = {"op": "StridedSlice", "attr": {"end_mask": {"i": "1"}}}
    entries = [
        files.sequential((3,), [files.dense("a/b", rng, activation="hard_sigmoid")]),
        files.layer("TFOpLambda", "tile", node=["stack", 1, 0, {"multiples": [1, 2]}], function="tile"),
        files.layer("TensorFlowOpLayer", "cut", node_def=node, constants={"1": [0, 1], "2": [0, 2], "3": [1, 1]}),
    ]
    training = {"optimizer_config": {"class_name": "RMSprop", "config": {"lr": 0.1, "decay": 0.1}}, "metrics": ["acc"]}
    files.write(path, entries, (3,), training=training, slots={"v:0": np.ones((3, 3)), "w:0": np.ones(3)})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [ours, from_keras_2])
def test_a_mutated_config_gives_a_model_or_a_named_error_in_little_memory(write, tmp_path, rng):
    write(path := tmp_path / "m.h5", rng)
    with h5py.File(path) as file:
        texts = {key: file.attrs[key] for key in ("model_config", "training_config")}
    values, errors = [10**7, 10**12, 10**30, -1, 0, 1e300, None, True, "", "x", [], [10**7], {}], []

    def load():
        try:
            load_model(path)
        except ValueError as error:
            errors.append(str(error))

    for _ in range(60):
        configs = {key: json.loads(text) for key, text in texts.items()}
        choices = [place for config in configs.values() for place in places(config)]
        if rng.random() < 0.5:  # numbers are few, and do the most harm
            choices = [(owner, key) for owner, key in choices if type(owner[key]) is int]
        owner, key = choices[rng.integers(len(choices))]
        owner[key] = values[rng.integers(len(values))]
        with h5py.File(path, "r+") as file:
            file.attrs.update({key: json.dumps(config) for key, config in configs.items()})
        assert peak_bytes(load) < 20_000_000, (key, owner)
    assert 10 < len(errors) < 60
    assert all("m.h5" in error for error in errors)
