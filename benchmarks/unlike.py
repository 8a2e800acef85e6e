"""What `batch_split` gives on unlike devices: half of a card beside a quarter of it, in mixed_float16.

    python benchmarks/unlike.py [WORKLOAD] [--split HALF QUARTER]

Steps are replayed on one batch that is already on the devices.
"""

import argparse

from workloads import WORKLOADS, compiled_model, random_data

import mirrored
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.speedup.dry_run import DryRun, seconds_a_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", nargs="?", default="resnet50", choices=list(WORKLOADS))
    parser.add_argument("--split", nargs=2, type=float, default=(5.0, 2.0), help="shares to try beside 'auto'")
    args = parser.parse_args()
    name = args.workload
    card = (mirrored.list_devices("gpu") or mirrored.list_devices("cpu"))[0]
    devices = card.split(2)[0], card.split(4)[3]
    mirrored.mixed_precision.set_global_policy("mixed_float16")
    model, batch = compiled_model(mirrored, name), random_data(name, WORKLOADS[name].batch_size)

    def milliseconds(batch_split: str | tuple[float, ...]) -> float:
        placement = Placement(devices, batch_split=batch_split)
        dry_run = DryRun(model, batch, placement, links.usable(placement))
        return 1e3 * seconds_a_step(dry_run.load(dry_run.program, devices))

    even = milliseconds((1.0, 1.0))
    print(f"{name} on {card.model or card.name}, split evenly: {even:.2f} ms", flush=True)
    for batch_split in "auto", tuple(args.split):
        own = milliseconds(batch_split)
        print(f"batch_split={batch_split!r}: {own:.2f} ms, {even / own:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
