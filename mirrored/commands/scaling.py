"""The `scaling` command."""

from typing import Any

import numpy as np

from mirrored import tree
from mirrored.devices.device import check_count
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor
from mirrored.models import load_model
from mirrored.speedup import scaling
from mirrored.training.planning import batch_specs


def report(file: str, batch_size: int, devices: list[str] | None, machine: str | None, plot: str | None) -> int:
    check_count("--batch-size", batch_size)
    model = load_model(file)
    if not model.compiled:
        raise ValueError(f"{file} has no optimizer and loss, so there is no step to time. Save it after `compile`.")
    x, y = _made_up_batch(model, batch_size)
    chosen = [int(name) if name.isdigit() else name for name in devices] if devices else None
    found = scaling(model, x, y, batch_size, devices=chosen, machine=machine)
    print(found)
    if plot:
        found.plot(plot)
    return 0


def _made_up_batch(model: Any, rows: int) -> Any:
    """A random batch of numbers from 0 to 1. Integers are then zeros, which every embedding and loss accepts."""
    rng = np.random.default_rng(0)

    def made_up(spec: Tensor) -> Array:
        return rng.random(spec.shape, np.float32).astype(dtypes.to_numpy(spec.dtype))

    try:
        return tree.map_structure(made_up, batch_specs(model, rows))
    except ValueError as error:
        raise ValueError(
            f"Model {model.name!r} does not declare the shapes of a batch. Call `mirrored.scaling` with your data."
        ) from error
