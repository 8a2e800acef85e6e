"""Keras's models take part in what saves memory."""

import keras
import numpy as np
import pytest

from mirrored import MirroredStrategy
from mirrored.compiler import chunked_logits, pipeline
from tests.helpers import replicas
from tests.test_promises import assert_close


@pytest.mark.parametrize("kind", ["GlorotUniform", "HeNormal", "RandomNormal", "Zeros", "Constant"])
def test_a_large_variable_is_made_when_a_step_needs_it(backend, kind):
    initializer = getattr(keras.initializers, kind)()
    model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, kernel_initializer=initializer)])
    assert model.weights[0].storage.deferred
    with replicas(backend, 2):
        kernel = model.predict(np.eye(512), 512, verbose=0)
    np.testing.assert_array_equal(kernel, initializer((512, 512)))


def test_the_devices_generate_a_uniform_table():
    keras.utils.set_random_seed(0)
    first, second = (keras.Variable(keras.initializers.RandomUniform(1, 3), (512, 512)) for _ in range(2))
    assert first.storage.deferred.on_devices
    values = first.numpy()
    np.testing.assert_allclose([values.min(), values.mean(), values.max()], [1, 2, 3], atol=0.01)
    assert abs(np.corrcoef(values.ravel(), second.numpy().ravel())[0, 1]) < 0.01


def test_a_variable_whose_seed_is_a_generator_is_made_at_once():
    initializer = keras.initializers.RandomUniform(seed=keras.random.SeedGenerator(1))
    assert not keras.Variable(initializer, (512, 512)).storage.deferred


def test_loaded_weights_go_straight_to_their_shards(rng, tmp_path):
    saved, model = (keras.Sequential([keras.Input((96,)), keras.layers.Dense(64)]) for _ in range(2))
    saved.save_weights(tmp_path / "saved.weights.h5")
    with MirroredStrategy(["cpu"] * 3, shard_weights=True):
        model.load_weights(tmp_path / "saved.weights.h5")
        assert model.weights[0].storage.is_sharded
        got = model.predict(x := rng.normal(size=(5, 96)), verbose=0)
    assert_close([got], [saved.predict(x, verbose=0)])


def test_logits_go_in_chunks(backend, rng, monkeypatch):
    monkeypatch.setattr(chunked_logits, "_LEAST_CHUNK_BYTES", 1)
    (x, y), graphs = rng.integers(0, 101, (2, 8, 30)), {}

    def trained(strategy):
        keras.utils.set_random_seed(0)
        ids, table = keras.Input((30,), dtype="int32"), keras.layers.ReversibleEmbedding(101, 4, mask_zero=True)
        model = keras.Model(ids, table(keras.layers.Dense(4, "tanh")(table(ids)), reverse=True))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.5), loss, weighted_metrics=["accuracy"])
        with strategy:
            history = model.fit(x, y, 4, sample_weight=x / 100, verbose=0).history
            return [*history.values(), *model.get_weights()]

    monkeypatch.setattr(pipeline, "observers", [lambda graph, stage: graphs.update({stage: graph})])
    got = trained(MirroredStrategy(replicas(backend, 2).devices, recompute=True))
    assert max(node.output.size for node in graphs["chunk_logits"].nodes) < 4 * 30 * 101 / 2
    assert_close(got, trained(replicas("cpu")))
