"""Wrote the files *.pickle and *.npz with release 0.1.0. Keep those as they are: every later version must open them."""

import pickle
from pathlib import Path

import numpy as np

import mirrored
from mirrored import layers


def functional(rng):
    inputs = mirrored.Input((3,))
    hidden = layers.Dropout(0.25)(layers.BatchNormalization()(layers.Dense(3, "tanh")(inputs)))
    model = mirrored.Model(inputs, layers.Dense(3, "softmax")(hidden + inputs))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, rng.normal(size=(12, 3)).astype("float32"), rng.integers(3, size=12)


def lstm(rng):
    stack = [layers.Embedding(6, 3, mask_zero=True), layers.LSTM(3), layers.Dense(1)]
    model = mirrored.Sequential([mirrored.Input((4,), dtype="int32"), *stack])
    model.compile("rmsprop", "mse", metrics=["mae"])
    return model, rng.integers(6, size=(12, 4)), rng.normal(size=(12, 1)).astype("float32")


def mixed_float16(rng):
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    model = mirrored.Sequential([mirrored.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(3, dtype="float32")])
    model.compile(mirrored.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model, *(0.5 * rng.normal(size=(2, 12, 3))).astype("float32")


def state_of(model):
    return [variable.numpy() for variable in model.weights + model.optimizer.variables]


if __name__ == "__main__":
    for make, replicas in (functional, 2), (lstm, 1), (mixed_float16, 1):
        mirrored.utils.set_random_seed(1)
        path = Path(__file__).with_name(make.__name__)
        with mirrored.MirroredStrategy(["cpu"] * replicas):
            model, x, y = make(np.random.default_rng(1))
            model.fit(x, y, batch_size=4, epochs=2, verbose=0)
            path.with_suffix(".pickle").write_bytes(pickle.dumps(model))
            state, predictions = state_of(model), model.predict(x, verbose=0)
            logs = model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history
        trained = {"later_loss": logs["loss"], "later_predictions": model.predict(x, verbose=0), "logs": list(logs)}
        np.savez_compressed(path.with_suffix(".npz"), *state, x=x, y=y, predictions=predictions, **trained)
