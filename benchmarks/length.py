"""Time to plan and to start two masked bidirectional LSTMs, against their length. Planning should not grow with it."""

import argparse
import time

import numpy as np

import mirrored
from mirrored import layers

BATCH = 32


def tagger(length: int) -> mirrored.Model:
    recurrent = [layers.Bidirectional(layers.LSTM(64, return_sequences=True)) for _ in range(2)]
    inputs = [mirrored.Input((length,), dtype="int32"), layers.Embedding(100, 32, mask_zero=True)]
    model = mirrored.Sequential([*inputs, *recurrent, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def seconds(call, *arguments) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    tagger(2).plan(BATCH)  # so that neither pays for imports
    short, long = (seconds(tagger(length).plan, BATCH) for length in (100, 1000))
    print(f"plan, 100 steps: {short:.2f} s; 1,000 steps: {long:.2f} s; ratio {long / short:.2f}")
    model, x = tagger(500), np.random.default_rng(0).integers(0, 100, (BATCH, 500))
    first, second = (seconds(model.train_on_batch, x, x[..., None] / 100) for _ in range(2))
    print(f"500 steps: the first batch takes {first:.1f} s, and the second {second:.1f} s")
