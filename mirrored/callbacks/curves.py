"""Drawing a history with matplotlib."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mirrored.presentation import import_pyplot

Logs = Mapping[str, list[Any]]

_PANELS_IN_A_ROW = 3


def plot(history: Logs, epochs: Logs, wanted: Sequence[str] | None, to_file: Any) -> Any:
    pyplot = import_pyplot("`History.plot`")

    names = _panels(history, [wanted] if isinstance(wanted, str) else wanted)
    rows, columns = math.ceil(len(names) / _PANELS_IN_A_ROW), min(len(names), _PANELS_IN_A_ROW)
    figure = pyplot.figure(figsize=(4.5 * columns, 3.5 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        _draw(figure.add_subplot(rows, columns, number), name, history, epochs)
    if to_file is not None:
        figure.savefig(to_file)
        pyplot.close(figure)
    return figure


def _panels(history: Logs, wanted: Sequence[str] | None) -> list[str]:
    numeric = (name for name, values in history.items() if np.asarray(values).dtype.kind in "biuf")
    known = list(dict.fromkeys(name.removeprefix("val_") for name in numeric))
    if not known:
        raise ValueError("There is nothing to plot: no epoch has ended.")
    if wanted and not set(wanted) <= set(known):
        raise ValueError(f"`metrics` must be among {known}, but got {list(wanted)}.")
    return list(wanted or known)


def _draw(axes: Any, name: str, history: Logs, epochs: Logs) -> None:
    for log, label, color in (name, "training", "C0"), (f"val_{name}", "validation", "C1"):
        if values := history.get(log):
            edited = len(epochs.get(log, [])) != len(values)
            x = np.array(range(len(values)) if edited else epochs[log]) + 1
            axes.plot(x, np.reshape(values, (len(values), -1)), ".-", color=color)[0].set_label(label)
    axes.set_title(name, parse_math=False, usetex=False)
    axes.set_xlabel("epoch")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
