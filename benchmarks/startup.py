"""Time from building each workload to the end of its first step, in a new process, with empty and warm caches.

python benchmarks/startup.py [small | full_size]
"""

import os
import subprocess
import sys
import tempfile
import time

from workloads import SETS, WORKLOADS, compiled_model, random_data


def first_step(name: str, replicas: int, slices: int) -> float:
    import mirrored

    x, y = random_data(name, replicas * WORKLOADS[name].batch_size)
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    start = time.perf_counter()
    card = (mirrored.list_devices("gpu") or mirrored.list_devices("cpu"))[0]
    with mirrored.MirroredStrategy(card.split(slices)[:replicas] if slices > 1 else [card]):
        compiled_model(mirrored, name).fit(x, y, batch_size=len(x), verbose=0)
    return time.perf_counter() - start


def cold_and_warm(name: str, replicas: int = 1, slices: int = 1) -> list[float]:
    """Each replica has one of the slices, and takes the workload's batch."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"MIRRORED_CACHE": cache, "CUDA_CACHE_PATH": cache}
        command = [sys.executable, __file__, name, str(replicas), str(slices)]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(first_step(sys.argv[1], *map(int, sys.argv[2:])))
        sys.exit()
    for name in SETS[sys.argv[1] if sys.argv[1:] else "small"]:
        cold, warm = cold_and_warm(name)
        print(f"{name:12} {cold:5.1f} s with empty caches, {warm:5.1f} s with warm ones", flush=True)
