"""One answer on any number of replicas, mirrors that stay equal, and no scope rules."""

import contextlib
import itertools

import numpy as np
import pytest

import mirrored
from mirrored import layers, ops, optimizers
from tests.helpers import replicas

# Four batches of 8 and one of 3: on 8 replicas the last leaves five with no rows. Four epochs are 20 steps.
ROWS, BATCH, EPOCHS = 35, 8, 4


class Centered(layers.Layer):
    """Reduces over the batch, in three ways."""

    def build(self, input_shape):
        self.gain = self.add_weight(shape=input_shape[-1:], initializer="ones")

    def call(self, x):
        return (x - ops.mean(x, axis=0)) * self.gain / (1 + ops.max(abs(x), axis=0)) + ops.sum(x) / 100


class Neighbours(layers.Layer):
    """Mixes rows in ways that no partial sum can."""

    def call(self, x):
        return ops.softmax(x @ ops.transpose(x)) @ x + x[::-1] / 2


class Subclassed(mirrored.Model):
    def __init__(self):
        super().__init__()
        self.stack = [layers.Dense(8, "tanh"), Centered(), layers.Dropout(0.25), Neighbours(), layers.Dense(3)]

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x)
        return x


def dense(rng):
    stack = [layers.Dense(16, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(3)]
    return mirrored.Sequential([mirrored.Input((5,)), *stack]), rng.normal(size=(ROWS, 5))


def residual(rng):
    images = mirrored.Input((8, 8, 3))
    x = layers.BatchNormalization()(layers.Conv2D(8, 3, strides=2, padding="same")(images))
    x = layers.Add()([x, layers.Conv2D(8, 3, padding="same", activation="gelu")(x)])
    x = layers.GlobalAveragePooling2D()(layers.Dropout(0.2)(layers.MaxPooling2D()(x)))
    return mirrored.Model(images, layers.Dense(3)(x)), rng.normal(size=(ROWS, 8, 8, 3))


def transformer(rng):
    tokens = mirrored.Input((6,), dtype="int32")
    x = layers.Embedding(20, 16, embeddings_initializer="glorot_uniform")(tokens)
    y = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 8)(y, y)])
    x = layers.GlobalAveragePooling1D()(layers.Dense(16, "gelu")(x))
    return mirrored.Model(tokens, layers.Dense(3)(x)), rng.integers(0, 20, (ROWS, 6))


def subclassed(rng):
    return Subclassed(), rng.normal(size=(ROWS, 5))


def wide(rng):
    """Its gradients fill several buckets, which travel in two rounds beside the backward pass."""
    stack = [layers.Dense(2100, "tanh"), layers.Dense(2100, "tanh"), layers.Dense(40, "tanh"), layers.Dense(3)]
    return mirrored.Sequential([mirrored.Input((64,)), *stack]), rng.normal(size=(ROWS, 64))


def train(build, strategy, optimizer=None, epochs=EPOCHS):
    mirrored.utils.set_random_seed(1)
    rng = np.random.default_rng(2)
    with strategy:
        model, x = build(rng)
        y, weights = rng.integers(0, 3, ROWS), rng.uniform(0.5, 2, ROWS)
        loss = mirrored.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer or optimizers.SGD(0.02, momentum=0.5), loss, metrics=["accuracy"])
        history = model.fit(x, y, BATCH, epochs, sample_weight=weights, validation_data=(x[:9], y[:9]), verbose=0)
        return model, [*model.get_weights(), *history.history.values(), model.predict(x, BATCH, verbose=0)]


def assert_close(got, wanted, tolerance=1e-5):
    for a, b in zip(got, wanted, strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_mirrored(model, count):
    for variable in (*model.weights, *model.optimizer.variables):
        assert len({variable.storage.on_replica(replica).tobytes() for replica in range(count)}) == 1, variable


@pytest.mark.parametrize("build", [dense, residual, transformer, subclassed])
def test_any_number_of_replicas_gives_the_answer_of_one_cpu(backend, build):
    _, wanted = train(build, replicas("cpu"))
    for count in (1, 2, 3, 8):
        model, got = train(build, replicas(backend, count))
        assert_close(got, wanted)
        assert_mirrored(model, count)


def test_large_gradients_give_one_answer(backend):
    model, got = train(wide, replicas(backend, 3), epochs=1)
    assert_close(got, train(wide, replicas(backend), epochs=1)[1])
    assert_mirrored(model, 3)


def test_adam_gives_one_answer(backend):
    _, wanted = train(subclassed, replicas(backend), optimizers.Adam(0.01))
    assert_close(train(subclassed, replicas(backend, 3), optimizers.Adam(0.01))[1], wanted)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("build", [residual, transformer])
def test_a_rerun_repeats_bit_for_bit(backend, build, policy):
    mirrored.mixed_precision.set_global_policy(policy)
    mirrored.config.set_tf32(True)
    mirrored.config.set_autotune(True)
    (model, first), (_, second) = (train(build, replicas(backend, 3), optimizers.Adam(), 2) for _ in range(2))
    assert_close(second, first, tolerance=0)
    assert_mirrored(model, 3)


def test_rows_are_never_padded_or_repeated(backend):
    model = mirrored.Sequential([mirrored.Input((2,)), layers.Dense(2)])
    model.set_weights([np.eye(2), np.zeros(2)])
    x = np.stack([np.arange(1.0, 8.0), np.zeros(7)], axis=1)
    model.compile(loss=mirrored.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    for count in (1, 2, 3, 8):
        with replicas(backend, count):
            assert model.evaluate(x, [0, 1, 0, 0, 0, 0, 1], 3, verbose=0)[1] == pytest.approx(5 / 7)
            np.testing.assert_array_equal(model.predict(x, 3, verbose=0), x)


def test_it_does_not_matter_where_a_model_is_built_compiled_or_loaded(backend, rng, tmp_path):
    strategy, x, y = replicas(backend, 2), rng.normal(size=(ROWS, 5)), rng.normal(size=(ROWS, 3))
    results = []
    for building, compiling, loading in itertools.product([strategy, contextlib.nullcontext()], repeat=3):
        mirrored.utils.set_random_seed(1)
        with building:
            model, _ = dense(rng)
        with compiling:
            model.compile("sgd", "mse")
        model.save(tmp_path / "m.h5")
        with loading:
            model = mirrored.load_model(tmp_path / "m.h5")
        with strategy:
            model.fit(x, y, BATCH, verbose=0)
        assert model._programs.placement.devices == strategy.devices
        results.append(model.get_weights())
    for result in results[1:]:
        assert_close(result, results[0], tolerance=0)


def test_the_innermost_scope_runs_a_model_and_is_remembered(backend, rng):
    two, three = replicas(backend, 2), replicas(backend, 3)

    def devices_used(model):
        model.predict(x, verbose=0)
        return model._programs.placement.devices

    homeless, x = dense(rng)
    assert devices_used(homeless) == (mirrored.list_devices()[0],)
    with two.scope():
        model, _ = dense(rng)
    assert devices_used(model) == two.devices
    with two, three:
        assert devices_used(model) == three.devices
        with mirrored.device("cpu"):
            assert devices_used(model) == (mirrored.device("cpu"),)
        assert devices_used(model) == three.devices
    assert devices_used(model) == three.devices


def test_training_goes_on_unbroken_as_a_model_moves(backend, rng):
    x, y = rng.normal(size=(ROWS, 5)), rng.normal(size=(ROWS, 3))

    def weights_after(*strategies):
        mirrored.utils.set_random_seed(1)
        model, _ = dense(rng)
        model.compile(optimizers.SGD(0.02, momentum=0.5), "mse")
        for strategy in strategies:
            with strategy:
                model.fit(x, y, BATCH, verbose=0)
        return model.get_weights()

    moved = weights_after(replicas(backend, 2), replicas("cpu"), replicas(backend, 3), replicas(backend, 2))
    assert_close(moved, weights_after(*[replicas("cpu")] * 4))
