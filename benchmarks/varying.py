"""A small transformer on batches of many lengths in random order, beside the same number of tokens at one length.

python benchmarks/varying.py           on the first GPU
python benchmarks/varying.py --fake    on the tests' fake driver, where no kernel runs: the host's share alone

For the cost of a first run ever, point MIRRORED_CACHE at an empty folder.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from workloads import CLASSES, POLICIES, VOCABULARY

import mirrored
from mirrored import layers

BATCH_SIZE, MEAN_LENGTH = 64, 256


def transformer(masked):
    """The `transformer` of workloads.py, for any length."""
    tokens = mirrored.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 512, mask_zero=masked)(tokens)
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(8, 64)(y, y)])
        y = layers.Dense(2048, activation="gelu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(512)(y)])
    model = mirrored.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))
    model.compile(mirrored.optimizers.Adam(1e-4), mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def batches_of(lengths):
    """Rows end in zeros, after half to all of their batch's length."""
    rng, batches = np.random.default_rng(0), []
    for length in lengths:
        tokens = rng.integers(1, VOCABULARY, (BATCH_SIZE, length), dtype="int32")
        tokens *= np.arange(length) < rng.integers(length // 2, length + 1, (BATCH_SIZE, 1))
        batches.append((tokens, rng.integers(0, CLASSES, BATCH_SIZE, dtype="int32")))
    return batches


def shuffled_lengths(count):
    return np.random.default_rng(0).permutation(count) + MEAN_LENGTH - count // 2


def epoch_seconds(model, batches):
    start = time.perf_counter()
    model.fit(batches, verbose=0)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", type=int, default=200)
    parser.add_argument("--masked", action="store_true")
    parser.add_argument("--policy", choices=POLICIES, default="mixed_float16")
    parser.add_argument("--fake", action="store_true")
    arguments = parser.parse_args()
    if arguments.fake:
        sys.path.append(str(Path(__file__).parents[1]))
        from tests import fake_driver

        fake_driver.install(1, memory_total=16 << 30, watches=False)
    mirrored.mixed_precision.set_global_policy(arguments.policy)
    model, count = transformer(arguments.masked), arguments.lengths
    varying, fixed = batches_of(shuffled_lengths(count)), batches_of([MEAN_LENGTH] * count)
    first, second, third = (epoch_seconds(model, varying) for _ in range(3))
    steady = min(epoch_seconds(model, fixed) for _ in range(3))
    print(f"{count} lengths: epochs of {first:.1f}, {second:.2f} and {third:.2f} s; at one length {steady:.2f} s")
    print(f"a new length costs {(first - third) / count:.3f} s; later epochs take {third / steady:.2f} times as long")


if __name__ == "__main__":
    main()
