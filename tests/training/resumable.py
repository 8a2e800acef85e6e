"""A run with every kind of state, for the tests of resuming. As a script: FOLDER DEVICE SAVE_FREQ."""

import pickle
import sys
from pathlib import Path

import numpy as np

import mirrored
from mirrored import callbacks, layers, optimizers, random
from mirrored.distribute.strategy import MirroredStrategy
from tests.training.models import table

EPOCHS, STEPS = 5, 5


class Noise(layers.Layer):
    """It draws from the global generator, in validation too."""

    def call(self, x):
        return x + random.normal(x.shape, stddev=0.1)


def network(seed=3, width=8, activation="relu", optimizer=None):
    mirrored.utils.set_random_seed(seed)
    hidden = [layers.Dense(width, activation), layers.BatchNormalization(), layers.Dropout(0.3), Noise()]
    model = mirrored.Sequential([*hidden, layers.Dense(3, "softmax")])
    optimizer = optimizer or optimizers.Adam(0.05, use_ema=True, gradient_accumulation_steps=2)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def run(folder, *more, model=None, rows=50, **options):
    """Everything that the run leaves behind."""
    model, folder = model or network(), Path(folder)
    folder.mkdir(exist_ok=True)
    own = [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        callbacks.EarlyStopping(patience=EPOCHS, restore_best_weights=True),
        callbacks.ModelCheckpoint(folder / "best.weights.h5", save_best_only=True, save_weights_only=True),
        callbacks.CSVLogger(folder / "log.csv", append=True),
    ]
    options = {"batch_size": 8, "epochs": EPOCHS, "validation_split": 0.25, "verbose": 0, **options}
    history = model.fit(*table(rows), callbacks=[*more, *own], **options)
    state = [np.array(variable) for variable in model.weights + model.optimizer.variables]
    model.load_weights(folder / "best.weights.h5")
    best, log = model.get_weights(), (folder / "log.csv").read_text()
    return {"state": state, "history": history.history, "epochs": history.epoch, "best": best, "log": log}


def announce(*_):
    print("step", flush=True)
    sys.stdin.readline()  # so that a slow test does not find the run over


if __name__ == "__main__":
    folder, device, every = sys.argv[1:]
    mirrored.config.set_tf32(False)
    mirrored.config.set_autotune(False)
    backup = callbacks.BackupAndRestore(Path(folder, "backup"), int(every))
    with MirroredStrategy([device] * 2):
        result = run(folder, backup, callbacks.LambdaCallback(on_train_batch_end=announce))
    Path(folder, "result").write_bytes(pickle.dumps(result))
