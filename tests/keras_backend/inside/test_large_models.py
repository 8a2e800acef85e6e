"""Keras's models take part in what saves memory."""

import keras
import numpy as np
import pytest

from tests.helpers import replicas


@pytest.mark.parametrize("kind", [keras.initializers.GlorotUniform, keras.initializers.Zeros])
def test_a_large_variable_is_made_when_a_step_needs_it(backend, kind):
    initializer = kind()
    model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512, kernel_initializer=initializer)])
    assert model.weights[0].storage.deferred
    with replicas(backend, 2):
        kernel = model.predict(np.eye(512), 512, verbose=0)
    np.testing.assert_array_equal(kernel, initializer((512, 512)))


def test_a_variable_whose_seed_is_a_generator_is_made_at_once():
    initializer = keras.initializers.RandomUniform(seed=keras.random.SeedGenerator(1))
    assert not keras.Variable(initializer, (512, 512)).storage.deferred
