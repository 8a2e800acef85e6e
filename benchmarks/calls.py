"""`model(x)` beside `predict_on_batch`, with the result read each time.

python benchmarks/calls.py           on the first GPU, or else the CPU
python benchmarks/calls.py --fake    on the tests' fake driver, where no kernel runs: the host's share alone
"""

import argparse
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, random_data

import mirrored

BATCH_SIZE = 8


def milliseconds(call, x):
    np.asarray(call(x))  # compiles
    return 1e3 * min(timeit.repeat(lambda: np.asarray(call(x)), number=10, repeat=20)) / 10


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["convnet", "mlp", "resnet18", "transformer"])
    parser.add_argument("--fake", action="store_true")
    arguments = parser.parse_args()
    if arguments.fake:
        sys.path.append(str(Path(__file__).parents[1]))
        from tests import fake_driver

        fake_driver.install(1, memory_total=16 << 30)
    for name in arguments.names:
        with mirrored.list_devices()[0]:
            model, x = WORKLOADS[name].build(mirrored), random_data(name, BATCH_SIZE)[0]
            called, predicted = map(partial(milliseconds, x=x), (model, model.predict_on_batch))
        print(f"{name}: model(x) {called:.2f} ms, predict_on_batch {predicted:.2f} ms, {called / predicted:.2f} times")


if __name__ == "__main__":
    main()
