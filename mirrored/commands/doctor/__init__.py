"""The `doctor` command: which checks run, and in what order."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from mirrored.cluster import joining, launchers
from mirrored.commands.doctor import copies, installation, training
from mirrored.commands.doctor.report import Check, Report
from mirrored.devices import discovery
from mirrored.devices.device import CPU, Device
from mirrored.distribute import MirroredStrategy, MultiWorkerMirroredStrategy

_ALGORITHMS = ("direct", "ring", "tree", "host")
_WORKER_TIMEOUT = 300


def check(json: str | None = None) -> int:
    """Run the checks and return the exit status. `json` names a file for the report, or is "-" for standard output."""
    launch = launchers.detect()
    if launch and launch.size != 1:
        return _check_as_worker(json)
    report = Report(json)
    report.run(_checks_of_one_process())
    return report.finish()


def _checks_of_one_process() -> Iterator[Check]:
    yield from _checks_of_the_installation()
    gpus = discovery.list_devices("gpu")
    for first, second in combinations(gpus, 2):
        yield f"Peer copies between {first.name} and {second.name}", partial(copies.between_peers, first, second)
        yield f"Copies between {first.name} and {second.name} by the host", partial(copies.by_host, first, second)
    for gpu in gpus:
        yield from _checks_of_a_card(gpu)
    yield from _checks_of_replicas(gpus if len(gpus) > 1 else (gpus or [CPU]) * 2)


def _checks_of_the_installation() -> Iterator[Check]:
    yield "Installation", installation.packages
    yield "Driver", installation.driver
    if discovery.list_devices("gpu"):
        yield "Libraries", installation.libraries


def _checks_of_a_card(gpu: Device) -> Iterator[Check]:
    policies = ["mixed_float16", *["mixed_bfloat16"] * (gpu.capability >= (8, 0))]
    yield f"Training on {gpu.name} against the CPU", partial(training.agreement, training.convolutional, gpu, CPU)
    for policy in policies:
        for name, build in (("Convolutions", training.convolutional), ("Attention", training.attentive)):
            yield f"{name} in {policy} on {gpu.name}", partial(training.agreement, build, gpu, CPU, policy)


def _checks_of_replicas(devices: Sequence[Device]) -> Iterator[Check]:
    first, names = devices[0], ", ".join(device.name for device in devices)
    yield (
        f"Training on {names} against {first.name} alone",
        lambda: training.agreement(training.convolutional, MirroredStrategy(devices), first),
    )
    if first.kind == "gpu":
        for algorithm in _ALGORITHMS:
            yield f"Large gradients with all_reduce={algorithm!r}", partial(_wide, devices, all_reduce=algorithm)
        yield "Sharded weights", partial(_wide, devices, shard_weights=True)
        if len(set(devices)) > 1 and _has_nccl():  # last, since a fault in it may hang the process
            yield "Large gradients with all_reduce='nccl'", partial(_wide, devices, all_reduce="nccl")


def _has_nccl() -> bool:
    from mirrored.backends.cuda import nccl

    try:
        nccl.library()
    except ImportError:
        return False
    return True


def _wide(devices: Sequence[Device], **options: Any) -> str:
    return training.agreement(training.wide, MirroredStrategy(devices, **options), devices[0])


def _check_as_worker(json: str | None) -> int:
    """Each worker checks its own device, and then all train together. The chief reports for them."""
    strategy = MultiWorkerMirroredStrategy(timeout=_WORKER_TIMEOUT)
    report = Report(json if strategy.is_chief else None, is_quiet=not strategy.is_chief)
    report.run(_checks_of_a_worker(strategy))
    for rank, results in joining.joined().barrier("comparing checks", payload=report.results).items():
        if rank != strategy.rank:
            report.add_from(f"Worker {rank}", results)
    return report.finish()


def _checks_of_a_worker(strategy: MultiWorkerMirroredStrategy) -> Iterator[Check]:
    (own,) = strategy.devices
    yield from _checks_of_the_installation()
    if own.kind == "gpu":
        yield from _checks_of_a_card(own)
    through = f"{strategy.num_workers} workers, through {'NCCL' if own.kind == 'gpu' else 'MPI'}"
    yield f"Training on {through}", partial(training.agreement, training.convolutional, strategy, own)
    yield f"Large gradients on {through}", partial(training.agreement, training.wide, strategy, own)
    sharded = partial(MultiWorkerMirroredStrategy, timeout=_WORKER_TIMEOUT, shard_weights=True)
    yield f"Sharded weights on {through}", lambda: training.agreement(training.wide, sharded(), own)
