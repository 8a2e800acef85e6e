"""Train a convolutional network on Fashion-MNIST in mixed precision, on any number of replicas."""

import argparse
import math
import time
from itertools import cycle, islice

import mirrored
from mirrored import MirroredStrategy, layers, optimizers
from mirrored.datasets import fashion_mnist

BATCH_SIZE = 256  # over all replicas together


def normalized(layer):
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def convolution(filters):
    return normalized(layers.Conv2D(filters, 3, padding="same", use_bias=False))


def build_model():
    # The images stay uint8 until they are on the device, which makes them a quarter of the size.
    stack = [mirrored.Input((28, 28, 1), dtype="uint8"), layers.Rescaling(1 / 255)]
    for filters in (32, 64):
        stack += [*convolution(filters), *convolution(filters), layers.MaxPooling2D(2), layers.Dropout(0.2)]
    stack += [layers.Flatten(), *normalized(layers.Dense(256, use_bias=False)), layers.Dropout(0.3)]
    return mirrored.Sequential([*stack, layers.Dense(10, "softmax")])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="where the four .gz files are (default: fetch them)")
    parser.add_argument("--replicas", type=int, metavar="N", help="spread over the GPUs (default: one each)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--policy", default="mixed_float16", choices=["mixed_float16", "mixed_bfloat16", "float32"])
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    (x_train, y_train), (x_test, y_test) = fashion_mnist.load_data(arguments.data)
    devices = mirrored.list_devices("gpu") or mirrored.list_devices("cpu")
    if arguments.replicas is not None:
        devices = list(islice(cycle(devices), arguments.replicas))

    mirrored.utils.set_random_seed(0)
    mirrored.mixed_precision.set_global_policy(arguments.policy)
    with MirroredStrategy(devices):
        model = build_model()
        steps = arguments.epochs * math.ceil(len(x_train) / BATCH_SIZE)
        optimizer = optimizers.Adam(optimizers.schedules.PolynomialDecay(3e-3, steps, end_learning_rate=0.0))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        start = time.perf_counter()
        model.fit(x_train[..., None], y_train, batch_size=BATCH_SIZE, epochs=arguments.epochs)
        seconds = time.perf_counter() - start

    _, accuracy = model.evaluate(x_test[..., None], y_test, batch_size=1000, verbose=0)
    print(f"Test accuracy: {accuracy:.2%}")
    print(f"Seconds in fit: {seconds:.1f}")


if __name__ == "__main__":
    main()
