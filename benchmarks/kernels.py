"""Show where a training step's time goes on the GPU, kernel by kernel.

python benchmarks/kernels.py resnet18 [--policy float32] [--in-order]
"""

import argparse
import time
from collections import Counter

from profiling import device_events
from workloads import WORKLOADS, compiled_model, random_data

import mirrored

STEPS = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--policy", default="mixed_float16")
    parser.add_argument("--in-order", action="store_true", help="list one step's kernels as they ran")
    args = parser.parse_args()
    mirrored.mixed_precision.set_global_policy(args.policy)
    for name in args.workloads:
        report(name, args.in_order)


def report(name: str, in_order: bool) -> None:
    workload = WORKLOADS[name]
    x, y = random_data(name, workload.batch_size * STEPS)
    start = time.perf_counter()
    model = compiled_model(mirrored, name)
    model.fit(x[: workload.batch_size], y[: workload.batch_size], workload.batch_size, verbose=0)
    print(f"{name}: {time.perf_counter() - start:.1f} s from building the model to the end of step 1")
    model.fit(x, y, workload.batch_size, verbose=0)
    events = device_events(lambda: model.fit(x, y, workload.batch_size, verbose=0))
    events = [event for event in events if "Memcpy HtoD" not in event.name]
    *_, first, last = (i for i, event in enumerate(events) if event.name == "gather_batch")
    step, totals = events[first:last], Counter()
    for event in step:
        totals[event.name[:100]] += event.device_time
        if in_order:
            print(
                f"{event.time_range.start - step[0].time_range.start:8.0f} {event.device_time:7.1f} {event.name[:100]}"
            )
    span = events[last].time_range.start - step[0].time_range.start
    print(f"{len(step)} kernels take {totals.total():.0f} us, in a step of {span:.0f} us")
    for kernel, total in totals.most_common(12):
        print(f"{total:8.1f} {kernel}")


if __name__ == "__main__":
    main()
