"""Time from building each workload to the end of its first step, in a new process, with empty and warm caches."""

import os
import subprocess
import sys
import tempfile
import time

from workloads import WORKLOADS, random_data


def first_step(name: str) -> float:
    import mirrored

    x, y = random_data(name, WORKLOADS[name].batch_size)
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    start = time.perf_counter()
    model = WORKLOADS[name].build(mirrored)
    model.compile("adam", mirrored.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, batch_size=len(x), verbose=0)
    return time.perf_counter() - start


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_step(sys.argv[1]))
        sys.exit()
    for name in WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"MIRRORED_CACHE": cache, "CUDA_CACHE_PATH": cache}
            cold, warm = (
                float(subprocess.check_output([sys.executable, __file__, name], env=environment)) for _ in "12"
            )
        print(f"{name:12} {cold:5.1f} s with empty caches, {warm:5.1f} s with warm ones", flush=True)
