"""Wrote the files format_3.*. Keep those as they are: every later version must open them.

The model comes from a file of Keras 2, for what format 3 added: its meanings, and names with slashes.
"""

import tempfile
from pathlib import Path

import numpy as np

from mirrored import load_model, seeds
from tests.saving import keras2_files as files

if __name__ == "__main__":
    seeds.set_random_seed(1)
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2, 12, 3)).astype("float32")
    entries = [files.dense("stem/a", rng, activation="hard_sigmoid"), files.dense("stem/b", rng)]
    training = {"optimizer_config": {"class_name": "RMSprop", "config": {"lr": 0.01, "decay": 0.1}}}
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(files.write(Path(folder, "old.h5"), entries, (3,), training=training))
    model.fit(x, y, batch_size=4, verbose=0)
    model.save(Path(__file__).with_name("format_3.h5"))
    model.save(Path(__file__).with_name("format_3.keras"))
    model.save_weights(Path(__file__).with_name("format_3.weights.h5"))
    state = [variable.numpy() for variable in model.weights + model.optimizer.variables]
    np.savez(Path(__file__).with_name("format_3.npz"), *state, x=x, predictions=model(x).numpy())
