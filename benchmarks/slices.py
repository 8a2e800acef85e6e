"""What mirroring gives on slices of one card, in mixed_float16.

    python benchmarks/slices.py [--parts oversized throughput ...] [--traces FOLDER] [--tiny]

Except in the `fit` parts, steps are replayed on one batch that is already on the devices.
Slices share one memory system, so only all_reduce="host", which crosses the PCIe bus, says anything of a real link.
`--tiny` only shows that this runs.
"""

import argparse
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from timeit import repeat

import numpy as np
from startup import cold_and_warm
from wires import probed_network
from workloads import WORKLOADS, compiled_model, random_data

import mirrored
from mirrored.compiler.program import Program, StreamId
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.runtime.step import Step
from mirrored.speedup.dry_run import DryRun, seconds_a_step
from mirrored.speedup.projection import own_work, project, with_only

LARGE = ("mlp", "resnet18", "transformer")


class Bench:
    """Each model, program and time is made once, for all the parts that need it."""

    def __init__(self, tiny: bool) -> None:
        self.tiny, self.card = tiny, (mirrored.list_devices("gpu") or mirrored.list_devices("cpu"))[0]
        self.quarters = tuple(self.card.split(4))
        self.model, self.dry_run, self.seconds = cache(self._model), cache(self._dry_run), cache(self._seconds)

    def batch_size(self, name: str) -> int:
        return 4 if self.tiny else WORKLOADS[name].batch_size

    def data(self, name: str, rows: int):
        return random_data("convnet" if self.tiny else name, rows)

    def _model(self, name: str, policy: str = "mixed_float16"):
        mirrored.mixed_precision.set_global_policy(policy)
        model = compiled_model(mirrored, "convnet" if self.tiny else name)
        model.optimizer.build(model.trainable_weights)
        return model

    def _dry_run(self, name: str, slices: int, batches: int, all_reduce: str) -> DryRun:
        placement = Placement(self.quarters[:slices], all_reduce)
        batch = self.data(name, batches * self.batch_size(name))
        return DryRun(self.model(name), batch, placement, links.usable(placement))

    def _seconds(self, name: str, slices: int, batches: int, all_reduce: str) -> float:
        dry_run = self.dry_run(name, slices, batches, all_reduce)
        return seconds_a_step(dry_run.load(dry_run.program, self.quarters[:slices]))


def say(text: str, is_met: bool, goal: str) -> None:
    print(f"  {text} [{'met' if is_met else 'MISSED'}: {goal}]", flush=True)


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:.3f} ms"


def oversized(bench: Bench, all_reduce: str, least: float) -> None:
    one, two = bench.seconds("oversized", 1, 1, "auto"), bench.seconds("oversized", 2, 1, all_reduce)
    text = f"{all_reduce}: one quarter {ms(one)}, two {ms(two)}, {one / two:.2f} times as fast"
    say(text, one / two >= least, f"at least {least}")


def independent(bench: Bench, name: str, timer: Callable[..., float] = seconds_a_step) -> tuple[float, float]:
    """Separate graphs of one process can hold each other up, so the jobs also run as one graph. The quicker counts."""
    alone = bench.dry_run(name, 1, 1, "auto")
    apart = timer(*(alone.load(alone.program, [quarter]) for quarter in bench.quarters))
    return apart, timer(alone.load(side_by_side(alone.program, 4), bench.quarters))


def say_throughput(name: str, apart: float, merged: float, together: float, least: float) -> None:
    share = min(apart, merged) / together
    text = f"{name}: four jobs {ms(apart)}, or {ms(merged)} in one graph; four replicas {ms(together)}, {share:.1%}"
    say(text, share >= least, f"at least {least:.0%}")


def throughput(bench: Bench, name: str) -> None:
    say_throughput(name, *independent(bench, name), bench.seconds(name, 4, 4, "auto"), 0.9)


def through_fit(bench: Bench, name: str) -> None:
    """The replicas are charged for a one-epoch `fit`, with its upload. The separate jobs only replay as many steps."""
    rows, steps = 4 * bench.batch_size(name), WORKLOADS[name].steps
    jobs = independent(bench, name, partial(sustained, steps))
    model, (x, y) = bench._model(name), bench.data(name, steps * rows)
    with mirrored.MirroredStrategy(bench.quarters):
        model.fit(x, y, rows, verbose=0)  # which compiles, and checks once that several devices are worth it
        together = seconds_of(lambda: model.fit(x, y, rows, verbose=0)) / steps
    say_throughput(name, *jobs, together, 0.95)


def sustained(count: int, *jobs: Step) -> float:
    """Seconds a step, over `count` of them. Unlike `seconds_a_step`, it keeps the card busy as long as a fit does."""

    def replay(count: int) -> None:
        for job in jobs * count:
            job.run()
        for job in jobs:
            job.backend.synchronize()

    replay(1)  # which uploads the variables
    return seconds_of(partial(replay, count)) / count


def seconds_of(work: Callable[[], object]) -> float:
    return statistics.median(repeat(work, gc.enable, number=1, repeat=3))


def side_by_side(program: Program, count: int) -> Program:
    """Copies of one device's program, which have nothing to do with each other."""

    def moved(buffers, replica: int):
        return tuple(buffer._replace(replica=replica) for buffer in buffers)

    instructions = [
        replace(i, stream=StreamId(r, i.stream.role), inputs=moved(i.inputs, r), outputs=moved(i.outputs, r))
        for i in program.instructions
        for r in range(count)
    ]
    copies = replace(
        program,
        shards=program.shards * count,
        bound={slot: sum((moved(one, r) for r in range(count)), ()) for slot, one in program.bound.items()},
        host_bytes=[0] * count,
        arena_bytes=program.arena_bytes * count,
        offsets={(r, slot): offset for (_, slot), offset in program.offsets.items() for r in range(count)},
    )
    return with_only(copies, instructions)


def hidden(bench: Bench, name: str) -> None:
    """The exchange time is that of the copies alone. What they do not add to the step is hidden."""
    dry_run, devices = bench.dry_run(name, 2, 1, "host"), bench.quarters[:2]
    program, whole = dry_run.program, bench.seconds(name, 2, 1, "host")
    work = seconds_a_step(dry_run.load(own_work(program, 2), devices))
    bare = with_only(program, (instruction for instruction in program.instructions if instruction.op == "copy"))
    copies = seconds_a_step(dry_run.load(bare, devices))
    share = 1 - (whole - work) / copies
    text = f"{name} through the host: step {ms(whole)}, work alone {ms(work)}, copies alone {ms(copies)}"
    say(f"{text}, {share:.0%} hidden", share >= 0.5, "at least 50%")


def sent(bench: Bench, name: str) -> None:
    model = bench.model(name, "float32")
    gradient = sum(4 * int(np.prod(weight.shape)) for weight in model.trainable_weights)
    nbytes = model.plan(bench.batch_size(name), "2xpcie3").bytes_sent
    text = f"{name} in float32 on 2xpcie3: {nbytes:,} of the gradient's {gradient:,} bytes, {nbytes / gradient:.1%}"
    say(text, nbytes <= 0.3 * gradient, "at most 30%")


def projection(bench: Bench, name: str, slices: int, batches: int, all_reduce: str) -> None:
    """It is given the replicas' own work and the speed of bare copies, but never the step that it predicts."""
    placement = Placement(bench.quarters[:slices], all_reduce)
    dry_run = bench.dry_run(name, slices, batches, all_reduce)
    timing = project(dry_run, dry_run.program, placement.devices, probed_network(placement))
    measured = bench.seconds(name, slices, batches, all_reduce)
    error = timing.step / measured - 1
    text = f"{name} on {slices}, {all_reduce}: projected {ms(timing.step)} (own work {ms(timing.own_work)})"
    say(f"{text}, measured {ms(measured)}, {error:+.1%}", abs(error) <= 0.15, "within 15%")


def compiling(bench: Bench, name: str) -> None:
    """From Python to the program."""
    plan = partial(bench.model(name).plan, 8 * bench.batch_size(name))
    say_compile_times(name, *(min(repeat(partial(plan, f"{n}xnvlink"), gc.enable, number=1, repeat=2)) for n in (1, 8)))


def starting(bench: Bench, name: str) -> None:
    """From building the model to the end of its first step, in a new process, on eighths of the card."""
    one, eight = (cold_and_warm("convnet" if bench.tiny else name, replicas, 8) for replicas in (1, 8))
    for caches, *times in zip(("empty", "warm"), one, eight, strict=True):
        say_compile_times(f"{name} with {caches} caches", *times)


def say_compile_times(name: str, one: float, eight: float) -> None:
    say(f"{name}: one device {one:.2f} s, eight {eight:.2f} s, {eight / one:.2f} times", eight <= 2 * one, "at most 2")


def trace(bench: Bench, folder: Path, name: str, slices: int, batches: int, all_reduce: str) -> None:
    path, rows = folder / f"{name}-{slices}-{all_reduce}.json", batches * bench.batch_size(name)
    model, timeline = bench._model(name), mirrored.callbacks.Timeline(path, steps=1)
    with mirrored.MirroredStrategy(bench.quarters[:slices], all_reduce=all_reduce):
        model.fit(*bench.data(name, rows), rows, epochs=3, verbose=0, callbacks=[timeline])
    print(f"  {path}", flush=True)


# Each has a workload, a number of quarter slices, how many of the workload's batches they share, and an algorithm.
SETUPS = [
    ("oversized", 2, 1, "auto"),
    ("oversized", 2, 1, "host"),
    ("resnet18", 2, 1, "host"),
    *((name, 4, 4, "auto") for name in LARGE),
]
PARTS = {
    "oversized": [(oversized, "auto", 1.4), (oversized, "host", 1.0)],
    "throughput": [(throughput, name) for name in LARGE],
    **{f"fit-{name}": [(through_fit, name)] for name in ("resnet50", "gpt2")},
    "hidden": [(hidden, "resnet18")],
    "sent": [(sent, "oversized")],
    "projection": [(projection, *setup) for setup in SETUPS],
    "compiling": [(compiling, name) for name in ("oversized", *LARGE)],
    "starting": [(starting, "mlp"), (starting, "resnet18")],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="*", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="also write a Timeline of each setup there")
    parser.add_argument("--tiny", action="store_true", help="a small model and batch in place of each workload")
    args = parser.parse_args()
    parts = {part: PARTS[part] for part in args.parts}
    if args.traces:
        parts["traces"] = [(trace, args.traces, *setup) for setup in [("oversized", 1, 1, "auto"), *SETUPS]]
    bench, start, failures = Bench(args.tiny), time.perf_counter(), 0
    for part, cases in parts.items():
        print(f"{part}, on {bench.card.model or bench.card.name}, from {time.perf_counter() - start:.0f} s", flush=True)
        for function, *arguments in cases:
            try:
                function(bench, *arguments)
            except Exception:
                failures += 1
                print(f"  FAILED: {arguments}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(f"{time.perf_counter() - start:.0f} s in all")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
