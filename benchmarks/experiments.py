"""How soon a warm worker starts a job, what sharing an array costs, and whether deleted models leak. Linux only.

python benchmarks/experiments.py [--gigabytes 2] [--rounds 50]
"""

import argparse
import re
import statistics
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np

import mirrored
from mirrored import experiments, layers
from mirrored.devices.memory import budget_of

WORKERS = 4
WARM_ROUNDS = 5
MB = 1e6


def proc_bytes(file: str, field: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)))


def private_bytes() -> int:
    return proc_bytes("self/smaps", "Anonymous") + proc_bytes("self/status", "VmPTE")


def build_and_fit(x: np.ndarray, y: np.ndarray) -> mirrored.Model:
    """10 MB of weights."""
    stack = [layers.Dense(1536, "relu"), layers.Dense(1536, "relu"), layers.Dense(10)]
    model = mirrored.Sequential([mirrored.Input((128,)), *stack])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=32, epochs=2, verbose=0)
    return model


def start_latency(device: mirrored.Device, x: np.ndarray, y: np.ndarray) -> None:
    with experiments.Pool([device], verbose=False) as pool:
        pool.submit(lambda: build_and_fit(x, y).count_params()).result()
        delays = []
        for _ in range(50):
            submitted = time.time()
            delays.append(1000 * (pool.submit(time.time).result() - submitted))
    print(
        f"From submit to the start of a job, on a warm {device.name} worker: median {statistics.median(delays):.1f} ms,"
        f" worst {max(delays):.1f} ms, straight after a training job {delays[0]:.1f} ms (target: 50 ms)"
    )


def sharing_cost(gigabytes: float) -> None:
    def read(array: np.ndarray) -> int:
        assert array.min() == 1
        time.sleep(0.3)  # so that each worker gets one of the jobs
        return private_bytes()

    with experiments.Pool(["cpu"] * WORKERS, verbose=False) as pool:
        data = experiments.share(np.broadcast_to(np.float32(1), int(gigabytes * 1e9) // 4))
        wait([pool.submit(time.sleep, 0) for _ in range(WORKERS)])
        before, after = (
            [job.result() for job in [pool.submit(read, array) for _ in range(WORKERS)]] for array in (data[:1], data)
        )
    print(
        f"{WORKERS} workers reading a shared {data.nbytes / 1e9:g} GB array add "
        f"{(sum(after) - sum(before)) / data.nbytes:.1%} to its memory, in private pages and page tables "
        f"(target: 10%). An idle worker has {statistics.mean(before) / MB:.0f} MB of its own"
    )


def leaks(device: mirrored.Device, rounds: int, x: np.ndarray, y: np.ndarray) -> None:
    readings = []
    with mirrored.MirroredStrategy([device] * 2):
        for _ in range(WARM_ROUNDS + rounds):
            build_and_fit(x, y)
            readings.append((budget_of(device).used, -(device.memory_free or 0), private_bytes()))
    held, card, host = (np.array(readings[-1]) - readings[WARM_ROUNDS - 1]) / MB
    on_card = f"the card's memory by {card:+.1f} MB, " if device.kind == "gpu" else ""
    print(
        f"{rounds} rounds of build, fit and delete of a 10 MB model on two {device.name} replicas change the models' "
        f"memory by {held:+.1f} MB, {on_card}and the process's host memory by {host:+.1f} MB (target: flat)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args()

    rng, device = np.random.default_rng(0), mirrored.list_devices()[0]
    x, y = rng.normal(size=(32, 128)).astype("float32"), rng.normal(size=(32, 10)).astype("float32")
    start_latency(device, x, y)
    sharing_cost(args.gigabytes)
    leaks(device, args.rounds, x, y)


if __name__ == "__main__":
    main()
