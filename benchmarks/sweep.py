"""Time the forward and backward pass of single layers beside PyTorch, and list those that take over 1.3 times as long.

    python benchmarks/sweep.py [--families depthwise attention ...] [--only TEXT] [--json sweep.json] [--tiny]

Both sides replay one CUDA graph on data that are on the device already. PyTorch's weights are in the policy's
precision, which spares it autocast's copies. `--compile` adds torch.compile, and takes far longer.
`--tiny` only shows that this runs.
"""

import argparse
import gc
import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from profiling import kernel_table
from sweep_cases import FAMILIES, FULL, TINY, Case
from torch_trainer import best_device, captured
from workloads import POLICIES

import mirrored
from mirrored.graph import dtypes
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function

SLOW = 1.3
ROUNDS, ROUND_SECONDS = 3, 0.02
Repeat = Callable[[int], None]  # runs so many passes, and waits for them


def our_passes(case: Case, x: np.ndarray, policy: str) -> Repeat:
    layer, dtype = case.ours(), x.dtype.name if case.ids else policy.removeprefix("mixed_")
    is_layer = isinstance(layer, mirrored.layers.Layer)
    symbolic = layer(mirrored.Input(batch_shape=x.shape, dtype=dtype))  # which builds the weights

    def both_passes(data):
        x, dy = data
        with mirrored.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True) if is_layer else layer(x)
        return y, tape.gradient(y, [x] * (not case.ids) + (layer.trainable_weights if is_layer else []), dy)

    function = Function(both_passes, (mirrored.device("gpu" if mirrored.list_devices("gpu") else "cpu"),))
    specs = Tensor(x.shape, dtype), Tensor(tuple(symbolic.shape), symbolic.dtype)
    step = function.step_for(specs)
    step.write_inputs(
        [x.astype(dtypes.to_numpy(dtype)), np.full(specs[1].shape, 1e-3, dtypes.to_numpy(specs[1].dtype))]
    )

    def repeat(count: int) -> None:
        for _ in range(count):
            step.run()
        function.backend.synchronize()

    return repeat


def their_passes(case: Case, array: np.ndarray, policy: str, compiles: bool) -> Repeat:
    device, layer, dtype = best_device(), case.theirs(), getattr(torch, policy.removeprefix("mixed_"))
    x, sources = torch.from_numpy(array).to(device), []
    if not case.ids:
        x = x.to(dtype).requires_grad_()
        sources.append(x)
    if isinstance(layer, torch.nn.Module):
        wants_floats = any(isinstance(part, torch.nn.BatchNorm2d) for part in layer.modules())  # as cuDNN does
        layout = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
        sources += layer.to(device, torch.float32 if wants_floats else dtype, memory_format=layout).parameters()
    torch.compiler.reset()
    forward = torch.compile(layer) if compiles else layer
    dy = torch.full_like(forward(x), 1e-3)

    def step() -> None:
        torch.autograd.grad(forward(x), sources, dy)

    run = captured(step) if device == "cuda" else step

    def repeat(count: int) -> None:
        for _ in range(count):
            run()
        getattr(torch, device).synchronize()

    return repeat


def milliseconds(repeat: Repeat) -> float:
    """A pass, in the best of a few rounds."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        repeat(count)
        return (time.perf_counter() - start) / count

    repeat(1)
    count = max(1, round(ROUND_SECONDS / timed(1)))
    return 1e3 * min(timed(count) for _ in range(ROUNDS))


def measure(case: Case, policy: str, compiles: bool) -> dict:
    """A slow case also gets both sides' kernels, so that it need not be run again to see why."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, case.ids, case.shape, "int32") if case.ids else rng.random(case.shape, "float32") - 0.5
    sides = {"mirrored": our_passes(case, x, policy), "torch": their_passes(case, x, policy, compiles)}
    row = {side: milliseconds(repeat) for side, repeat in sides.items()}
    row["ratio"] = row["mirrored"] / row["torch"]
    if row["ratio"] > SLOW:
        row["kernels"] = {side: kernel_table(lambda r=repeat: r(3), 3) for side, repeat in sides.items()}
    return row


def line(row: dict) -> str:
    figures = row.get("error") or f"{row['mirrored']:9.3f} {row['torch']:9.3f} {row['ratio']:6.2f}"
    return f"{row['case']:62} {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--policy", default="mixed_float16", choices=POLICIES)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the rows to this file, with the slow cases' kernels")
    args = parser.parse_args()
    mirrored.mixed_precision.set_global_policy(args.policy)
    cases = {f"{name}: {c.name}": c for name in args.families for c in FAMILIES[name](TINY if args.tiny else FULL)}
    print(f"{'milliseconds':62} {'mirrored':>9} {'torch':>9} {'ratio':>6}")
    rows = []
    for name in (name for name in cases if args.only in name):
        try:
            rows.append({"case": name} | measure(cases[name], args.policy, args.compile))
        except Exception as error:  # one case must not cost the run
            traceback.print_exc()
            rows.append({"case": name, "error": f"failed: {error!r:.100}"})
        print(line(rows[-1]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
        gc.collect()
        torch.cuda.empty_cache()
    slow = sorted((row for row in rows if row.get("ratio", 0) > SLOW), key=lambda row: -row["ratio"])
    failed = [row for row in rows if "error" in row]
    print(f"\nOf {len(rows)}, {len(slow)} take over {SLOW} times as long as in PyTorch, and {len(failed)} failed.")
    for row in slow + failed:
        print(line(row))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
