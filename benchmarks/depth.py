"""Time from building a model to the end of its first step, against its depth. It should grow in proportion."""

import argparse
import time

import numpy as np

import mirrored
from mirrored import layers


def seconds_to_first_step(blocks: int) -> float:
    start = time.perf_counter()
    x = inputs = mirrored.Input((32,))
    for _ in range(blocks):
        x = layers.Add()([x, layers.Dense(32, "relu")(layers.BatchNormalization()(x))])
    model = mirrored.Model(inputs, layers.Dense(1)(layers.LayerNormalization()(x)))
    model.compile("adam", "mse")
    rng = np.random.default_rng(0)
    model.fit(rng.normal(size=(16, 32)), rng.normal(size=(16, 1)), verbose=0)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=30, help="of the shallow model; the deep one has ten times more")
    blocks = parser.parse_args().blocks
    seconds_to_first_step(2)  # so that neither pays for imports and the device's start
    shallow, deep = seconds_to_first_step(blocks), seconds_to_first_step(10 * blocks)
    print(f"{blocks} blocks: {shallow:.2f} s; {10 * blocks} blocks: {deep:.2f} s; ratio {deep / shallow:.1f}")
