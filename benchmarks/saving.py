"""Time and peak memory of saving and loading a large model, against plain h5py on the same arrays.

    python benchmarks/saving.py [--megabytes 1024] [--rounds 5] [--folder .]

Both sides sync what they write and replace the file of the round before. Loads come from the page cache.
Memory is what NumPy and Python allocate during the call, as a share of the weights: a load must keep 1.
"""

import argparse
import os
import tempfile
import time
import tracemalloc
from collections import defaultdict
from functools import partial
from pathlib import Path

import h5py

import mirrored

WIDTH = 2048


def plain_save(arrays, path):
    with h5py.File(path, "w") as file:
        for index, array in enumerate(arrays):
            file[str(index)] = array
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def plain_load(path):
    with h5py.File(path, "r") as file:
        return [dataset[()] for dataset in file.values()]


def seconds(action):
    start = time.perf_counter()
    result = action()  # noqa: F841 (freeing it is not part of the load)
    return time.perf_counter() - start


def peak_bytes(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path())
    options = parser.parse_args()
    count = max(1, options.megabytes * 2**20 // (4 * WIDTH**2))
    model = mirrored.Sequential([mirrored.Input((WIDTH,)), *(mirrored.layers.Dense(WIDTH) for _ in range(count))])
    arrays = [weight.storage.get() for weight in model.weights]
    size = sum(array.nbytes for array in arrays)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ways = {
            "h5py": (partial(plain_save, arrays), plain_load),
            ".h5": (model.save, mirrored.load_model),
            ".keras": (model.save, mirrored.load_model),
            ".weights.h5": (model.save_weights, model.load_weights),
        }
        actions = {name: [partial(f, Path(folder, f"model{name}")) for f in pair] for name, pair in ways.items()}
        times = defaultdict(list)
        for _ in range(options.rounds):
            for name, pair in actions.items():
                times[name].append([seconds(action) for action in pair])
                arrays[:] = [weight.storage.get() for weight in model.weights]
        best = {name: [min(column) for column in zip(*rows, strict=True)] for name, rows in times.items()}
        print(f"{size / 2**20:.0f} MiB, best of {options.rounds}")
        print("h5py takes {:.2f} s to save and {:.2f} s to load".format(*best["h5py"]))
        print(f"{'format':12} {'save time':>10} {'load time':>10} {'save memory':>12} {'load memory':>12}")
        for name, pair in actions.items():
            save, load = (ours / plain for ours, plain in zip(best[name], best["h5py"], strict=True))
            saving, loading = (peak_bytes(action) / size for action in pair)
            print(f"{name:12} {save:10.2f} {load:10.2f} {saving:12.2f} {loading:12.2f}")


if __name__ == "__main__":
    main()
