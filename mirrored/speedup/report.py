"""What `scaling` found, as a table, as advice and as a plot."""

import os
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from mirrored.devices.device import Device
from mirrored.presentation import format_table, import_pyplot

_WORTH_IT = 1.1  # the least gain for which more devices are advised
_EFFICIENT = 0.8


class Row(NamedTuple):
    devices: int
    step_seconds: float
    speedup: float  # over one device
    waiting_seconds: float  # the part of the step that would go if transfers took no time


@dataclass(frozen=True, repr=False)
class Scaling:
    """A row for each number of devices. It prints as a table, with how the times were found and with advice."""

    rows: tuple[Row, ...]
    batch_size: int
    devices: tuple[Device, ...]  # on which something was timed
    machine: str | None
    _exchange_advice: str

    @property
    def method(self) -> str:
        """Whether the times were "measured" or "projected"."""
        return "measured" if self.machine is None else "projected"

    @property
    def advice(self) -> str:
        """How many devices to use, and what holds back a larger number."""
        best, last = self.rows[0], self.rows[-1]
        if best is last:
            return "There is one device here. To see what more would give, name a machine, such as '2xpcie4'."
        for row in self.rows:
            best = row if row.speedup >= _WORTH_IT * best.speedup else best
        verdict = f"Use {best.devices} devices: they are {best.speedup:.2f} times as fast as one."
        if best.devices == 1:
            verdict = "Use one device: more do not pay at this batch size."
        return verdict if last.speedup >= _EFFICIENT * last.devices else f"{verdict} {self._shortfall(last)}"

    def _shortfall(self, row: Row) -> str:
        """Explain the main reason why the speed-up on this many devices is less than linear."""
        lost = row.step_seconds - self.rows[0].step_seconds / row.devices
        if row.waiting_seconds > lost / 2:
            share = row.waiting_seconds / row.step_seconds
            return f"On {row.devices}, {share:.0%} of a step is waiting for the exchange. {self._exchange_advice}"
        return (
            f"On {row.devices}, each has too little of the batch for the work that they all repeat. "
            "Try a larger batch, or one model on each device with `experiments.Pool`."
        )

    def _caveats(self) -> list[str]:
        if self.devices[0].kind == "cpu":
            return ["These are the times of a CPU, on which replicas take turns. They say nothing of GPUs."]
        if self.machine is None and len({device.whole for device in self.devices}) < len(self.devices):
            return ["Replicas that share a card share its memory, so these times say nothing of real links."]
        return []

    def _title(self) -> str:
        names = ", ".join(device.name for device in self.devices)
        if self.machine is None:
            return f"Batch size {self.batch_size}, measured on {names}"
        return f"Batch size {self.batch_size}, projected onto {self.machine} from kernels timed on {names}"

    def __repr__(self) -> str:
        table = [("devices", "ms a step", "speed-up", "ms waiting")]
        for count, step, speedup, waiting in self.rows:
            table.append((str(count), f"{1e3 * step:.3f}", f"{speedup:.2f}", f"{1e3 * waiting:.3f}"))
        notes = (textwrap.fill(text, 100) for text in (self.advice, *self._caveats()))
        return "\n".join([self._title(), format_table(table, str.rjust), *notes])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a Matplotlib figure of the speed-up against the ideal, after saving it if `path` is given."""
        pyplot = import_pyplot("Plotting a `scaling` report")
        counts = [row.devices for row in self.rows]
        figure, axes = pyplot.subplots(figsize=(6, 4), layout="constrained")
        axes.plot(counts, counts, ":", color="C7", label="ideal")
        axes.plot(counts, [row.speedup for row in self.rows], "o--" if self.machine else "o-", label=self.method)
        for row in self.rows:
            label, place = f"{1e3 * row.step_seconds:.3g} ms", (row.devices, row.speedup)
            axes.annotate(label, place, xytext=(0, 8), textcoords="offset points", ha="center")
        axes.margins(x=0.1)
        axes.set(xticks=counts, xlabel="devices", ylabel="speed-up", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_title(textwrap.fill(self._title(), 60))
        axes.legend()
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure
