"""Time `fit` of an LSTM on mirrored and on Keras with JAX, each in a process of its own.

    python recurrent.py --units 256 --length 200 --batch-size 128

The time to the first step runs from making the model to the end of that step, and so includes compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import numpy as np

CONTENDERS = ("mirrored", "keras-jax")
FEATURES, CLASSES, ROUNDS = 64, 10, 3


def measure(options: argparse.Namespace) -> dict[str, float]:
    if options.contender == "keras-jax":
        os.environ.update(KERAS_BACKEND="jax", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import keras as k
    else:
        import mirrored as k

    rng, batch = np.random.default_rng(0), options.batch_size
    x = rng.standard_normal((batch * options.steps, options.length, FEATURES), "float32")
    y = rng.integers(0, CLASSES, len(x), "int32")

    def fit(rows: int, epochs: int = 1) -> float:
        start = time.perf_counter()
        model.fit(x[:rows], y[:rows], batch_size=batch, epochs=epochs, verbose=0)
        return time.perf_counter() - start

    start = time.perf_counter()
    model = k.Sequential([k.Input(x.shape[1:]), k.layers.LSTM(options.units), k.layers.Dense(CLASSES)])
    model.compile("adam", k.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit(batch)
    first = time.perf_counter() - start
    seconds = min(fit(len(x), options.epochs) for _ in range(ROUNDS))
    return {"ms": 1e3 * seconds / (options.steps * options.epochs), "first": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"units": 256, "length": 200, "batch-size": 128, "steps": 25, "epochs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--contender", choices=CONTENDERS, help="time only this one, in this process")
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(measure(options)))
        return
    ms = []
    for contender in CONTENDERS:
        command = [sys.executable, *sys.argv, "--contender", contender]
        result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        print(f"{contender:10} {result['ms']:8.2f} ms a step {result['first']:6.1f} s to the first step", flush=True)
        ms.append(result["ms"])
    print(f"mirrored trains {ms[1] / ms[0]:.2f} times as fast as keras-jax")


if __name__ == "__main__":
    main()
