"""A plain CuPy job on each GPU: first from one thread, then in a process each. With no GPU, NumPy stands in."""

import importlib

import numpy as np

import mirrored
from mirrored import experiments


def largest_eigenvalue(matrix):
    """By power iteration, on whichever device is current. The result may still be on its way."""
    xp = importlib.import_module("cupy" if mirrored.list_devices("gpu") else "numpy")
    matrix = xp.asarray(matrix)
    vector = xp.ones(len(matrix))
    for _ in range(100):
        vector = matrix @ vector
        length = xp.linalg.norm(vector)
        vector /= length
    return length


devices = mirrored.list_devices("gpu") or [mirrored.device("cpu")] * 2
matrices = [np.random.default_rng(seed).random((512, 512)) for seed in range(len(devices))]

# Each block only queues work on its device's stream, so the devices compute at the same time.
pending = []
for device, matrix in zip(devices, matrices, strict=True):
    with device:
        pending.append(largest_eigenvalue(matrix))
mirrored.synchronize()

# In a pool, a job's own card is CuPy's device 0, and its CuPy results arrive as NumPy arrays.
with experiments.Pool(devices) as pool:
    from_workers = list(pool.map(largest_eigenvalue, matrices))

for device, here, there in zip(devices, pending, from_workers, strict=True):
    with device:
        print(f"{device.name}: {float(here):.6f} in this process, {float(there):.6f} in a worker")
