"""The five promises, for Keras's models."""

import gc
import os
import weakref

import keras
import numpy as np
import pytest
from keras import layers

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


def test_the_cuda_back_end_gives_that_answer_on_fake_cards(machine):
    expected = programs.train_noisy(replicas("cpu"))
    machine(2, computes=True)
    assert_same(programs.train_noisy(replicas("gpu", 2)), expected, 1e-5)


def test_mirrors(backend, model, data):
    with replicas(backend, 3):
        model.fit(*data, batch_size=4, verbose=0)
    for variable in model.variables:
        assert_same([variable.storage.on_replica(replica) for replica in (1, 2)], [variable.numpy()] * 2)


def test_no_scope_rules(model, data):
    def devices():
        model.evaluate(*data, verbose=0)
        return len(model._runner._programs.placement.devices)

    with replicas("cpu", 2):
        model.compile("sgd", "mse")
    assert devices() == 2
    with replicas("cpu", 3):
        model.fit(*data, verbose=0)
    assert devices() == 3
    np.testing.assert_allclose(model.predict(data[0], verbose=0), model(data[0]), atol=1e-6)


def test_a_models_memory_goes_with_it(data):
    model = programs.noisy(keras)
    model.predict(data[0], verbose=0)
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


def test_a_pool_trains_and_returns_keras_models():
    def job(model):
        programs.train(keras, model, shuffle=False)
        return model, os.getpid()

    model = programs.images(keras)
    with experiments.Pool(["cpu"]) as pool:
        trained, process = pool.submit(job, model).result()
    assert process != os.getpid()
    assert_same(trained.get_weights(), job(model)[0].get_weights(), 1e-6)
