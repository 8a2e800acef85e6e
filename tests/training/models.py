"""A small model and its data, for the tests of feeding and of faults."""

import numpy as np

import mirrored
from mirrored import layers, optimizers

ROWS = 50


def table(rows=ROWS):
    """Small whole numbers, which every dtype holds exactly."""
    rng = np.random.default_rng(1)
    return rng.integers(0, 4, (rows, 4)).astype("float32"), rng.integers(0, 3, rows)


def classifier(optimizer=None):
    mirrored.utils.set_random_seed(3)
    model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(8, "relu"), layers.Dense(3, "softmax")])
    model.compile(optimizer or optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def regressor(*front, loss="mse", optimizer=None):
    mirrored.utils.set_random_seed(3)
    model = mirrored.Sequential([mirrored.Input((4,)), *front, layers.Dense(8, "relu"), layers.Dense(1)])
    model.compile(optimizer or optimizers.Adam(0.01), loss)
    return model


def trained(model, *data, **options):
    model.fit(*data, **{"batch_size": 8, "verbose": 0, **options})
    return model


def batches_of(*arrays, size=8):
    return [tuple(array[start : start + size] for array in arrays) for start in range(0, len(arrays[0]), size)]


def assert_same_weights(a, b):
    for x, y in zip(a.get_weights(), b.get_weights(), strict=True):
        assert np.isfinite(x).all()
        np.testing.assert_array_equal(x, y)
