"""Timing a step on 1, 2, 4 ... N devices."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mirrored.cluster.process_group import ALONE
from mirrored.compiler.program import Program
from mirrored.compiler.simulation import Network, network_of
from mirrored.devices import discovery, links
from mirrored.devices.device import Device, Placement, check_count, placement_in_force
from mirrored.devices.interconnect import Topology
from mirrored.distribute import MirroredStrategy
from mirrored.models import Model
from mirrored.speedup.dry_run import DryRun, seconds_a_step
from mirrored.speedup.projection import Timing, own_work, project, without_choices
from mirrored.speedup.report import Row, Scaling
from mirrored.training.arguments import Reader
from mirrored.training.loop.slowdown import exchange_advice


def scaling(
    model: Any,
    x: Any,
    y: Any,
    batch_size: int,
    *,
    devices: Iterable[discovery.Name] | None = None,
    machine: str | None = None,
) -> Scaling:
    """Find out whether more GPUs would train a model faster, by timing its step on 1, 2, 4 ... N devices.

    - `model`: a compiled model, ours or Keras's. It is left unchanged, except that a Keras
      model that is not built yet gets built.
    - `x`, `y`: training data. The batch is their first rows, repeated if there are too few.
    - `batch_size`: the size of the whole batch, the same on every number of devices.
    - `devices`: where to measure. The default is the devices in force, or the model's own if it has several, or else
      every GPU.
    - `machine`: a machine that you do not have, such as "4xpcie4" or "8xnvlink". Kernels are then timed on the device
      at hand, or on `devices`, and transfers are simulated on that machine's links. A number in front, as in
      "4x8xnvlink", means that many nodes, with a process for each card.

    Returns a report that prints as a table with advice. Each of its `rows` has `devices`, `step_seconds`, `speedup` and
    `waiting_seconds`, and its `plot()` draws them.

    ```pycon
    >>> model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> report = mirrored.scaling(model, np.ones((64, 4)), np.ones((64, 1)), 64, machine="2xpcie4")
    >>> report.method, [row.devices for row in report.rows]
    ('projected', [1, 2])

    ```
    """
    check_count("batch_size", batch_size)
    if hasattr(model, "_runner_for"):  # a model of Keras, on our back end
        model = model._runner_for("scaling", x, y)
    elif not isinstance(model, Model):
        raise TypeError(f"`model` must be a Model, ours or Keras's after `set_as_keras_backend`, but got {model!r}.")
    model._require_compiled("scaling")
    data = Reader.of(model).arrays(x, y)
    batch = data.take(np.arange(batch_size) % len(data))
    placement = model._next_placement()
    chosen = _chosen(devices, placement, machine)
    split = placement.batch_split if chosen == placement.devices and placement.group is ALONE else "auto"
    placement = placement._replace(devices=chosen, group=ALONE, topology=None)
    named = None if machine is None else links.usable(placement, machine)
    rows: list[Row] = []
    for count in _counts(len(named.names if named else placement.devices)):
        here = placement._replace(
            devices=chosen[:count], batch_split=split if isinstance(split, str) else split[:count]
        )
        topology = _first(named, count) if named else links.usable(here)
        dry_run = DryRun(model, batch, here, topology)
        timing = _mean_timing(dry_run, here.devices, network_of(topology) if named else None)
        speedup = rows[0].step_seconds / timing.step if rows else 1.0
        rows.append(Row(count, timing.step, speedup, max(timing.step - timing.own_work, 0.0) if rows else 0.0))
    return Scaling(tuple(rows), int(batch_size), here.devices, machine, exchange_advice(here, dry_run.program))


def _chosen(devices: Iterable[discovery.Name] | None, usual: Placement, machine: str | None) -> tuple[Device, ...]:
    if devices is None and machine is not None:
        return usual.devices[:1]
    if devices is None and (placement_in_force() or len(usual.devices) > 1):
        return usual.devices
    return MirroredStrategy(devices).devices


def _counts(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _first(topology: Topology, count: int) -> Topology:
    names, table = topology.names[:count], tuple(row[:count] for row in topology.links[:count])
    return replace(topology, names=names, links=table, _nodes=topology._nodes[:count])


def _mean_timing(dry_run: DryRun, devices: Sequence[Device], network: Network | None) -> Timing:
    """Average the timings of a step's programs. They are projected if there is a `network`, and else measured."""
    step = own = 0.0
    for program, share in dry_run.mix:
        timing = project(dry_run, program, devices, network) if network else _measure(dry_run, program, devices)
        step, own = step + share * timing.step, own + share * timing.own_work
    return Timing(step, own)


def _measure(dry_run: DryRun, program: Program, devices: Sequence[Device]) -> Timing:
    whole = seconds_a_step(dry_run.load(program, devices))
    if len(devices) == 1:
        return Timing(whole, whole)
    plain = without_choices(program)  # assume that transfers take the same fraction of its time
    stretch = 1 if plain is program else whole / seconds_a_step(dry_run.load(plain, devices))
    return Timing(whole, stretch * seconds_a_step(dry_run.load(own_work(plain, len(devices)), devices)))
