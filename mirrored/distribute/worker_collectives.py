"""`all_reduce` and `broadcast` on users' own arrays between workers, through host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.devices.device import CPU, Placement
from mirrored.distribute.collectives import check_one_each, is_on_card
from mirrored.graph import dtypes


def all_reduce(placement: Placement, arrays: Sequence[Any]) -> list[Any]:
    group = placement.group
    with group.together():
        check_one_each(placement, arrays)
        own = CPU.put(arrays[0])
        if (dtype := dtypes.standardize(own.dtype)) == "bool":
            raise ValueError("`arrays` must be numbers, but got bool.")
        group.barrier("in `all_reduce`", {"the array": f"{dtype}{list(own.shape)}"})
        total = np.array(own, dtypes.to_numpy(dtypes.widened(dtype)), order="C")
        group.transport.wait(group.transport.start_sum(total.reshape(-1)), "in `all_reduce`")
    total = total.astype(own.dtype, copy=False)
    return [placement.devices[0].put(total) if is_on_card(arrays[0]) else total]


def broadcast(placement: Placement, array: Any) -> list[Any]:
    group = placement.group
    with group.together():
        own = np.asarray(CPU.put(array), order="C") if group.is_chief else np.empty(0)
        shape, dtype, from_card = group.from_chief(
            "in `broadcast`", lambda: (own.shape, dtypes.standardize(own.dtype), is_on_card(array))
        )
        own = own if group.is_chief else np.empty(shape, dtypes.to_numpy(dtype))
        group.transport.broadcast(own)
    return [placement.devices[0].put(own) if from_card else own]
