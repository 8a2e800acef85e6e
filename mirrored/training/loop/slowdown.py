"""Warning when communication makes a fit slower than it would be on one device."""

import time
import warnings
from itertools import pairwise
from weakref import WeakSet

from mirrored.compiler.costs import instruction_seconds
from mirrored.compiler.program import HOST, Program
from mirrored.compiler.simulation import network_of, simulate
from mirrored.devices import links
from mirrored.devices.device import Placement
from mirrored.devices.interconnect import Topology
from mirrored.runtime.function import Function
from mirrored.runtime.step import Step
from mirrored.training.loop.batches import Collect
from mirrored.training.loop.polling import ErrorPoller

_SETTLING_SECONDS = 0.25  # a shorter fit loses too little to matter
_WINDOWS, _WINDOW_STEPS = 3, 4
_CLEARLY_SLOWER = 1.1
_CLOSE_ENOUGH = 0.02

_judged: WeakSet[Function] = WeakSet()


class SlowdownCheck:
    """Times a few of a fit's steps, once for each compiled model. The time on one device is estimated, not measured."""

    def __init__(self, poller: ErrorPoller) -> None:
        self._poller, self._devices = poller, poller.programs.placement.devices
        self._started: float | None = None
        self._times: list[float] = []  # between windows of steps
        self._steps = 0
        self._cycle = int(getattr(poller.programs.model.optimizer, "gradient_accumulation_steps", None) or 1)
        self._window = -(-_WINDOW_STEPS // self._cycle) * self._cycle

    def after(self, collect: Collect) -> Collect:
        """Return `collect` followed by the check, unless the replicas are on the CPU or share a device."""
        if self._devices[0].kind == "cpu" or not 1 < len(self._devices) == len(set(self._devices)):
            return collect

        def both(step: Step, rows: int) -> None:
            collect(step, rows)
            if len(self._times) <= _WINDOWS and self._poller.function not in _judged:
                self._count(step, rows)

        return both

    def _count(self, step: Step, rows: int) -> None:
        self._started = self._started or time.perf_counter()
        self._steps += 1
        is_due = self._steps >= self._window and time.perf_counter() - self._started >= _SETTLING_SECONDS
        if not is_due or rows < (self._poller.feed.batch_size or 0):
            return
        step.backend.synchronize()
        self._times.append(time.perf_counter())
        if len(self._times) > _WINDOWS:
            _judged.add(self._poller.function)
            self._judge(step.program, rows, min(b - a for a, b in pairwise(self._times)) / self._window)
        self._steps = 0

    def _judge(self, program: Program, rows: int, measured: float) -> None:
        function = self._poller.function
        topology = links.usable(function.placement)
        seconds = _kernel_seconds(program, topology)
        own = _own_seconds(program, topology, seconds, measured, self._cycle)
        if measured < _CLEARLY_SLOWER * own:  # one device would have at least a replica's work
            return
        alone = function.program_for(function.latest_specs, links.usable(Placement(self._devices[:1])))
        share = sum(each for each, i in zip(seconds, program.instructions, strict=True) if i.stream.replica == 0)
        single = own * sum(_kernel_seconds(alone, topology)) / share
        if measured >= _CLEARLY_SLOWER * single:
            warnings.warn(
                f"Training on {len(self._devices)} devices seems slower than on one. A step on {rows} rows takes "
                f"{1e3 * measured:.3g} ms (measured), of which {1e3 * (measured - own):.3g} ms is spent waiting for "
                f"the exchange (estimated). One device would take {1e3 * single:.3g} ms (estimated). "
                f"{exchange_advice(function.placement, program)} `mirrored.scaling` measures each number of devices.",
                stacklevel=2,
            )


def exchange_advice(placement: Placement, program: Program) -> str:
    """What would make a step wait less for its exchange."""
    ways = ["a larger batch"] + ["`gradient_dtype='bfloat16'`"] * (not placement.gradient_dtype)
    if placement.all_reduce != "auto":
        ways.append("`all_reduce='auto'`")
    elif any(i.outputs[0].slot == HOST for i in program.instructions):
        ways.append("cards with peer access (see `mirrored doctor`)")
    return f"Try {', '.join(ways)}, or one model on each device with `experiments.Pool`."


def _kernel_seconds(program: Program, topology: Topology) -> list[float]:
    processor = topology._speeds.processor
    return [0.0 if i.op == "copy" else instruction_seconds(i, processor) for i in program.instructions]


def _own_seconds(program: Program, topology: Topology, seconds: list[float], measured: float, cycle: int) -> float:
    """Estimate how much of a `measured` step is compute, if one step in each `cycle` communicates.

    Time that the links do not explain counts as compute, slow data and callbacks included, so doubt gives no warning.
    Less compute hides less of the communication, so the estimate is iterated down from `measured`.
    """
    network, least, own = network_of(topology), simulate(program, seconds), measured
    while own > least:
        waiting = (simulate(program, [each * own / least for each in seconds], network) - own) / cycle
        previous, own = own, max(measured - waiting, least)
        if previous - own < _CLOSE_ENOUGH * measured:
            break
    return own
