"""Train a 3-D U-Net to find the ball in noisy volumes that also hold a box of the same brightness."""

import argparse

import numpy as np

import mirrored
from mirrored import MirroredStrategy, layers


def volumes(count, size, rng):
    """Made-up scans, and for each voxel whether it is in the ball."""
    grid = np.indices((size,) * 3)
    to_ball, to_box = grid - rng.uniform(0.2 * size, 0.8 * size, (2, count, 3, 1, 1, 1))
    ball = np.linalg.norm(to_ball, axis=1) < size / 4
    box = np.abs(to_box).max(axis=1) < size / 8
    scans = (ball | box) + rng.normal(0, 0.5, ball.shape)
    return scans[..., None].astype("float32"), ball[..., None].astype("uint8")


def block(x, filters):
    for _ in range(2):
        x = layers.ReLU()(layers.GroupNormalization(2)(layers.Conv3D(filters, 3, padding="same")(x)))
    return x


def u_net(filters, levels):
    """For volumes of any size that `levels` halvings divide."""
    x = scan = mirrored.Input((None, None, None, 1))
    skips = []
    for level in range(levels):
        skips.append(block(x, filters << level))
        x = layers.MaxPooling3D(2)(skips[-1])
    x = layers.SpatialDropout3D(0.05)(block(x, filters << levels))
    for skip in reversed(skips):
        x = layers.Conv3DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.concatenate([x, skip]), skip.shape[-1])
    return mirrored.Model(scan, layers.Conv3D(1, 1, activation="sigmoid")(x))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=16)
parser.add_argument("--filters", type=int, default=8)
parser.add_argument("--epochs", type=int, default=6)
arguments = parser.parse_args()

rng = np.random.default_rng(0)
(x, y), (x_test, y_test) = volumes(64, arguments.size, rng), volumes(16, arguments.size, rng)

mirrored.utils.set_random_seed(0)
with MirroredStrategy():
    model = u_net(arguments.filters, levels=2)
    model.compile(mirrored.optimizers.Adam(0.01), "dice", metrics=[mirrored.metrics.BinaryIoU([1], name="iou")])
    model.fit(x, y, batch_size=4, epochs=arguments.epochs)
    print(f"Held-out intersection over union: {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")
