"""Wrote the files format_2.*. Keep those as they are: every later version must open them."""

from pathlib import Path

import numpy as np

from mirrored import layers, seeds
from mirrored.models import Sequential

if __name__ == "__main__":
    seeds.set_random_seed(1)
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2, 12, 3)).astype("float32")
    hidden = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(0.25)]
    model = Sequential([layers.Input((3,)), *hidden, layers.Dense(3)])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=4, verbose=0)
    model.save(Path(__file__).with_name("format_2.h5"))
    model.save(Path(__file__).with_name("format_2.keras"))
    model.save_weights(Path(__file__).with_name("format_2.weights.h5"))
    state = [variable.numpy() for variable in model.weights + model.optimizer.variables]
    np.savez(Path(__file__).with_name("format_2.npz"), *state, x=x, predictions=model(x).numpy())
