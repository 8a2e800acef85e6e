"""The five promises, for Keras's models."""

import gc
import os
import signal
import weakref

import keras
import numpy as np
import pytest
from keras import layers

import mirrored
from mirrored import experiments
from tests.helpers import replicas
from tests.keras_backend import programs


def assert_same(found, expected, tolerance=0):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    model = programs.noisy(keras)
    model.compile("adam", "mse")
    return model


@pytest.fixture
def data(model):
    return programs.data_for(keras, model)


def state(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def test_one_answer_with_statistics_noise_and_shuffling(backend):
    one, three, again = (programs.train_noisy(replicas(backend, count)) for count in (1, 3, 3))
    assert_same(three, one, 1e-5)
    assert_same(again, three)
    assert len(set(one[0])) == len(one[0])


def attending():
    inputs = keras.Input((6,), dtype="int32")
    x = layers.Embedding(5, 16, mask_zero=True)(inputs)
    attention = layers.MultiHeadAttention(2, 16, dropout=0.2, use_bias=False)
    x = layers.GroupNormalization(2)(x + attention(x, x, use_causal_mask=True))
    return keras.Model(inputs, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-5), ("mixed_float16", 2**-7)])
def test_what_the_compiler_recognizes_gives_the_answer_of_eager_steps(backend, policy, tolerance, monkeypatch):
    monkeypatch.setattr("mirrored.graph.attention._LONGEST_WHOLE", 4)
    monkeypatch.setattr("mirrored.graph.attention._BLOCK_QUERIES", 4)

    def train(**options):
        keras.utils.set_random_seed(0)
        keras.mixed_precision.set_global_policy(policy)
        try:
            model = attending()
        finally:
            keras.mixed_precision.set_global_policy("float32")
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3), 16.0), "mse", **options)
        before = model.get_weights()
        model.fit(*programs.data_for(keras, model), batch_size=5, verbose=0)
        return [new - old for new, old in zip(model.get_weights(), before, strict=True)]

    expected = train(run_eagerly=True)
    with replicas(backend, 2):
        assert_same(train(), expected, tolerance * max(np.abs(change).max() for change in expected))


def test_the_cuda_back_end_gives_that_answer_on_fake_cards(machine):
    expected = programs.train_noisy(replicas("cpu"))
    machine(2, computes=True)
    assert_same(programs.train_noisy(replicas("gpu", 2)), expected, 1e-5)


def test_mirrors(backend, model, data):
    with replicas(backend, 3):
        model.fit(*data, batch_size=4, verbose=0)
    for variable in model.variables:
        assert_same([variable.storage.on_replica(replica) for replica in (1, 2)], [variable.numpy()] * 2)


def test_no_scope_rules(backend, model, data):
    def devices():
        model.evaluate(*data, verbose=0)
        return len(model._runner._programs.placement.devices)

    with replicas(backend, 2):
        model.compile("sgd", "mse")
    assert devices() == 2
    with replicas(backend, 3):
        model.fit(*data, verbose=0)
    assert devices() == 3
    np.testing.assert_allclose(model.predict(data[0], verbose=0), model(data[0]), atol=1e-6)


def test_a_models_memory_goes_with_it(backend, data):
    model = programs.noisy(keras)
    model.compile("adam", "mse")
    with replicas(backend):
        model.fit(*data, verbose=0)
    workspace = weakref.ref(model._runner._programs.workspace)
    del model
    gc.collect()
    assert workspace() is None


def test_no_bad_step_is_committed(backend, model, data):
    x, y = data
    with replicas(backend, 2):
        model.train_on_batch(x, y)
        before, x[7, 0] = state(model), np.nan
        with pytest.raises(ValueError, match="NaN"):
            model.fit(x, y, verbose=0)
        assert_same(state(model), before)
        with pytest.warns(UserWarning, match="NaN"):
            model.fit(x, y, epochs=3, callbacks=[keras.callbacks.TerminateOnNaN()], verbose=0)
        assert_same(state(model), before)


def test_nor_is_a_bad_step_of_an_uncompiled_loop(model, data):
    def step(x):
        with mirrored.GradientTape() as tape:
            loss = keras.ops.mean((model(x, training=True) - data[1]) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    def kept():
        return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]

    first = model.get_weights()
    step(data[0])
    before = kept()
    assert not np.array_equal(before[0], first[0])
    with pytest.raises(ValueError, match="NaN or infinite"):
        step(data[0] * np.nan)
    assert_same(kept(), before)


def test_ctrl_c_leaves_the_last_whole_step(backend, model, data):
    def interrupt(batch, logs):
        if batch == 2:
            signal.raise_signal(signal.SIGINT)

    keras.utils.set_random_seed(0)
    twin, (x, y) = programs.noisy(keras), data
    twin.compile("adam", "mse")
    options = {"batch_size": 3, "shuffle": False, "verbose": 0}
    with replicas(backend, 2):
        with pytest.raises(KeyboardInterrupt):
            model.fit(x, y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)], **options)
        twin.fit(x[:6], y[:6], **options)
    assert_same(state(model), state(twin))


@pytest.mark.parametrize(("method", "name"), [("save", "m.keras"), ("save", "m.h5"), ("save_weights", "m.weights.h5")])
def test_a_save_that_fails_leaves_the_old_file(method, name, model, data, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("No space left on device")

    save, path = getattr(model, method), tmp_path / name
    save(path)
    model.train_on_batch(*data)
    save(path)
    saved = model.get_weights()
    model.train_on_batch(*data)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr("h5py.Group.create_dataset", refuse)
        save(path)
    model.load_weights(path)
    assert_same(model.get_weights(), saved)
    assert os.listdir(tmp_path) == [name]


def test_an_overflow_lowers_the_loss_scale_and_changes_nothing_else(backend, data):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(2)])
    finally:
        keras.mixed_precision.set_global_policy("float32")
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0), "mse")
    (x, y), before = data, model.get_weights()
    with replicas(backend, 2):
        model.train_on_batch(x * 1e6, y)
        assert float(model.optimizer.dynamic_scale) == 32
        assert_same(model.get_weights(), before)
        losses = model.fit(x, y, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_so_does_an_overflow_under_an_optimizer_that_a_model_keeps_for_itself(backend, model, data):
    class Own(keras.Sequential):
        def train_step(self, data):
            with mirrored.GradientTape() as tape:
                loss = keras.ops.mean((self(data[0], training=True) - data[1]) ** 2)
                scaled = self.second.scale_loss(loss)
            self.second.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    own, before = Own([keras.Input((4,)), model]), model.get_weights()
    own.second = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64.0)
    own.compile()
    with replicas(backend, 2):
        own.fit(data[0], data[1] * 1e38, verbose=0)
    assert float(own.second.dynamic_scale) == 32
    assert_same(model.get_weights(), before)


def test_a_pool_trains_and_returns_keras_models(backend):
    def job(model):
        mirrored.config.set_tf32(False)
        programs.train(keras, model, shuffle=False)
        return model, os.getpid()

    model = programs.images(keras)
    with experiments.Pool(replicas(backend).devices) as pool:
        trained, process = pool.submit(job, model).result()
    assert process != os.getpid()
    assert_same(trained.get_weights(), job(model)[0].get_weights(), 1e-6)
