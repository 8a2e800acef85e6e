"""What feeding and checking cost. Each figure is a ratio of timings from one run.

python data.py checks    a workload's step with and without the checks for bad data (GPU)
python data.py stream    resnet18 streamed from a memory map, against data on the device (GPU)
python data.py hdf5      a compressed HDF5 file read shuffled, against in order
python data.py rows      ten times the rows, streamed: time and memory
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
from workloads import WORKLOADS, random_data

import mirrored
from mirrored.backends import backend_for
from mirrored.runtime.faults import Faults
from mirrored.training import compiled
from mirrored.training.checks.nan_check import NanCheck
from mirrored.training.data import stored
from mirrored.training.data.array_feed import ArrayFeed
from mirrored.training.data.arrays import Data


def workload(name: str) -> mirrored.Model:
    model = WORKLOADS[name].build(mirrored)
    model.compile("adam", mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def epoch_seconds(model: mirrored.Model, x, y, batch_size: int, epochs: int) -> float:
    """The quickest epoch after the first, which compiles and uploads."""
    ends: list[float] = []
    clock = mirrored.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(x, y, batch_size, epochs, verbose=0, callbacks=[clock])
    return float(np.diff(ends).min())


def in_turns(runs: list[Callable[[], float]], rounds: int) -> np.ndarray:
    return np.min([[run() for run in runs] for _ in range(rounds)], axis=0)


def checks(arguments: argparse.Namespace) -> None:
    """Without the checks there is no `require` at all, not even of the labels."""
    for name in arguments.workloads:
        batch_size = WORKLOADS[name].batch_size
        steps = arguments.steps or (400 if name == "convnet" else 10)
        x, y = random_data(name, steps * batch_size)

        def run(model: mirrored.Model, bare: bool, x=x, y=y, batch_size=batch_size) -> float:
            with ExitStack() as stack:
                for owner, method in (
                    [(NanCheck, "add_to"), (compiled, "require_finite"), (Faults, "guard")] if bare else []
                ):
                    stack.enter_context(patch.object(owner, method, lambda *_: None))
                return epoch_seconds(model, x, y, batch_size, 4)

        models = workload(name), workload(name)
        checked, bare = in_turns([lambda m=models: run(m[0], False), lambda m=models: run(m[1], True)], 3)
        print(f"{name}: {1e3 * bare / steps:.4f} ms a step, and the checks add {checked / bare - 1:.1%}")


def stream(arguments: argparse.Namespace) -> None:
    batch_size, steps = WORKLOADS["resnet18"].batch_size, arguments.steps or 40
    (x, y), model = random_data("resnet18", steps * batch_size), workload("resnet18")
    np.save(arguments.folder / "x.npy", x)
    mapped = np.load(arguments.folder / "x.npy", mmap_mode="r")

    def run(x, streamed: bool) -> float:
        backend = backend_for(mirrored.MirroredStrategy([arguments.device]).devices)
        with patch.object(backend, "room_for_data", lambda: 0) if streamed else nullcontext():
            return epoch_seconds(model, x, y, batch_size, 3)

    resident, streamed = in_turns([lambda: run(x, False), lambda: run(mapped, True)], 2)
    print(f"resnet18: {1e3 * resident / steps:.3f} ms a step; streamed, {resident / streamed:.1%} of that speed")


def hdf5(arguments: argparse.Namespace) -> None:
    images = np.random.default_rng(0).integers(0, 32, (20_000, 32, 32, 3), np.uint8)
    backend = backend_for((mirrored.device("cpu"),))

    def read(dataset: h5py.Dataset, seed: int | None) -> float:
        start = time.process_time()
        for _ in ArrayFeed(Data.of(dataset), 128, backend, reused=False).batches(seed):
            pass
        return time.process_time() - start

    with h5py.File(arguments.folder / "x.h5", "w") as file:
        for chunks in ((1, 32, 32, 3), (100, 32, 32, 3), True):
            x = file.create_dataset(str(chunks), data=images, chunks=chunks, compression="gzip", compression_opts=1)
            for label, room in (("fits in memory", 2 * images.nbytes), ("does not fit", images.nbytes * 3 // 4)):
                with patch.object(stored, "room_on_host", lambda room=room: room):
                    ordered, shuffled = in_turns([lambda x=x: read(x, None), lambda x=x: read(x, 0)], 2)
                print(f"chunks {x.chunks}, {label}: shuffled takes {shuffled / ordered:.2f} times as long")


def rows(arguments: argparse.Namespace) -> None:
    model = mirrored.Sequential([mirrored.Input((1024,)), mirrored.layers.Dense(1)])
    model.compile("sgd", "mse")

    def measure(count: int) -> np.ndarray:
        x, y = np.memmap(arguments.folder / str(count), "float32", "w+", shape=(count, 1024)), np.zeros(count)
        x[:] = 0.01

        def fit() -> float:
            start = time.process_time()
            model.fit(x, y, 100, verbose=0)
            return time.process_time() - start

        (seconds,) = in_turns([fit], 3)
        tracemalloc.start()
        fit()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([seconds, peak])

    seconds, peak = measure(200_000) / measure(20_000)
    print(f"ten times the rows: {seconds:.1f} times the time, {peak:.2f} times the memory allocated")


def main() -> None:
    commands = {command.__name__: command for command in (checks, stream, hdf5, rows)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="+", choices=commands)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["convnet", "mlp"], help="for `checks`")
    parser.add_argument("--policy", default="float32")
    parser.add_argument("--steps", type=int, help="in an epoch")
    arguments = parser.parse_args()
    mirrored.mixed_precision.set_global_policy(arguments.policy)
    arguments.device = (mirrored.list_devices("gpu") or ["cpu"])[0]
    with tempfile.TemporaryDirectory() as folder, mirrored.MirroredStrategy([arguments.device]):
        arguments.folder = Path(folder)
        for name in arguments.commands:
            commands[name](arguments)


if __name__ == "__main__":
    main()
