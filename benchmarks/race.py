"""Time three training epochs of each workload on each contender, side by side.

    python race.py --set full_size --contenders mirrored torch-tuned --policy mixed_float16

Each pair gets a process of its own. All warm up together, then they are timed one at a time, in turns.
`mirrored:N` runs N replicas on one device, at the same global batch size. `keras-mirrored` is Keras on mirrored.
The tasks `evaluate` and `predict` are for the contenders that have those methods.
Every pair holds its memory until the race ends, so race the full-size set a few workloads at a time.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product

from memory import mirrored_meter, process_megabytes, torch_meter
from profiling import kernel_table
from workloads import POLICIES, SETS, WORKLOADS, compiled_model, random_data

CONTENDERS = ("mirrored", "keras-jax", "torch-eager", "torch-tuned")
EPOCHS = 3
REPLY = "@@ "


def fit_trainer(contender: str, name: str, x, y, batch_size: int, policy: str, task: str) -> Callable[[int], float]:
    """Train as a user of `fit` would: NumPy arrays in, default settings."""
    if contender == "keras-jax":
        os.environ.update(KERAS_BACKEND="jax", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        from contextlib import nullcontext

        import keras as k

        scope = nullcontext()
    else:
        import mirrored as k

        device = (k.list_devices("gpu") or ["cpu"])[0]
        scope = k.MirroredStrategy([device] * int(contender.partition(":")[2] or 1))
        if contender.startswith("keras"):
            k.set_as_keras_backend()
            import keras as k
    k.mixed_precision.set_global_policy(policy)
    with scope:
        model = compiled_model(k, name)
    if task == "evaluate":
        return lambda epochs: [model.evaluate(x, y, batch_size=batch_size, verbose=0) for _ in range(epochs)][-1]
    if task == "predict":
        return lambda epochs: [model.predict(x, batch_size=batch_size, verbose=0).flat[0] for _ in range(epochs)][-1]
    return lambda epochs: model.fit(x, y, batch_size=batch_size, epochs=epochs, verbose=0).history["loss"][-1]


def serve(job: dict) -> None:
    """Train one epoch to warm up, then EPOCHS on each request, and report each time."""
    contender, name, policy = job["contender"], job["workload"], job["policy"]
    signal.alarm(job["patience"])
    batch_size = job["batch_size"] or WORKLOADS[name].batch_size
    steps = job["steps"] or WORKLOADS[name].steps
    x, y = random_data(name, batch_size * steps)
    start, meter = time.perf_counter(), lambda: 0
    if contender.startswith("torch"):
        from torch_trainer import trainer

        train = trainer(name, x, y, batch_size, policy, contender == "torch-tuned")
        meter = torch_meter() if job["memory"] and contender == "torch-tuned" else meter
    else:
        meter = mirrored_meter() if job["memory"] and contender.startswith("mirrored") else meter
        train = fit_trainer(contender, name, x, y, batch_size, policy, job["task"])
    epochs = 1
    while True:
        loss = float(train(epochs))
        seconds = time.perf_counter() - start
        signal.alarm(0)
        report = {"seconds": seconds, "ms": 1e3 * seconds / steps / epochs, "loss": loss, "mb": meter() / 1e6}
        print(REPLY + json.dumps(report | {"process_mb": process_megabytes()}), flush=True)
        request = sys.stdin.readline().strip()
        if request == "profile":
            print(REPLY + json.dumps(kernel_table(lambda: train(1), steps)), flush=True)
        if request != "train":
            return
        epochs, start = EPOCHS, time.perf_counter()


def reply(worker: subprocess.Popen, request: str | None = None):
    if request:
        print(request, file=worker.stdin, flush=True)
    return next((json.loads(line[len(REPLY) :]) for line in worker.stdout if line.startswith(REPLY)), None)


def summarize(row: dict, seen: list[dict | None]) -> None:
    """Add a pair's figures to its row, and print them."""
    label = f"{row['task']:8} {row['policy']:14} {row['workload']:12} {row['contender']:13}"
    if not seen[-1]:
        print(label, "failed", flush=True)
        return
    times = [report["ms"] for report in seen[1:]]
    row.update({key: seen[-1][key] for key in ("loss", "mb", "process_mb")})
    row.update(ms=statistics.median(times), first_s=seen[0]["seconds"])
    print(f"{label} {row['ms']:8.3f} {min(times):8.3f} {max(times):8.3f} {row['first_s']:11.1f}s", end=" ")
    print(f"{row['loss']:7.3f} {row['mb']:6.0f} {row['process_mb'] or '-':>7}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", default="small", choices=list(SETS))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="instead of a whole set")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--policy", nargs="+", default=["mixed_float16"], choices=POLICIES)
    parser.add_argument("--task", nargs="+", default=["fit"], choices=("fit", "evaluate", "predict"))
    parser.add_argument("--memory", action="store_true", help="on a GPU, also measure mirrored's and torch-tuned's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="instead of the workload's own")
    parser.add_argument("--steps", type=int, help="steps in an epoch, instead of the workload's own")
    parser.add_argument("--json", help="also write the rows to this file")
    parser.add_argument("--profile", nargs="+", default=[], metavar="CONTENDER", help="add their kernels to that file")
    parser.add_argument("--patience", type=int, default=400, help="seconds that a first epoch may take")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(json.loads(args.serve))
        return

    shared = {"batch_size": args.batch_size, "steps": args.steps, "memory": args.memory, "patience": args.patience}
    names = args.workloads or SETS[args.set]
    rows = [
        {"task": task, "policy": policy, "workload": workload, "contender": contender, **shared}
        for task, policy, workload, contender in product(args.task, args.policy, names, args.contenders)
        if task == "fit" or not contender.startswith("torch")
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, __file__, "--serve", json.dumps(row)], **pipes) for row in rows]
    epochs = [[reply(worker)] for worker in workers]
    for _ in range(args.rounds):
        for worker, seen in zip(workers, epochs, strict=True):
            if seen[-1]:
                seen.append(reply(worker, "train"))
    print(f"{'':50} {'ms/step':>8} {'min':>8} {'max':>8} {'first epoch':>12} {'loss':>7} {'MB':>6} {'process':>7}")
    for row, seen in zip(rows, epochs, strict=True):
        summarize(row, seen)
    for row, worker, seen in zip(rows, workers, epochs, strict=True):
        if seen[-1] and row["contender"] in args.profile:
            row["kernels"] = reply(worker, "profile")
        worker.communicate()
        if args.json:  # each time, so that a profile that hangs loses nothing
            with open(args.json, "w") as file:
                json.dump(rows, file, indent=1)


if __name__ == "__main__":
    main()
