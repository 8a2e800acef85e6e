"""Each replica's share of a batch. Shares change how long a step takes, and not what it computes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import NamedTuple

from mirrored.devices import speeds
from mirrored.devices.device import Device, Placement

EVEN: tuple[float, ...] = ()
# Shares grow a little faster than speeds. Each replica has work that does not shrink with its rows, such as reading
# and updating the weights, and that takes longer on a slow device. And if an estimate is off, a row too many costs
# less on a fast one.
_SPEED_EXPONENT = 1.25


class Capacity(NamedTuple):
    """How many rows one replica should take for its speed, and the bytes of memory that it has."""

    rows: float | None  # only its ratio to another's means anything
    memory: float


def checked(batch_split: object, replicas: int) -> str | tuple[float, ...]:
    """Validate a strategy's `batch_split` argument."""
    if isinstance(batch_split, str) and batch_split == "auto":
        return batch_split
    shares = list(batch_split) if isinstance(batch_split, Iterable) and not isinstance(batch_split, dict | set) else []
    if len(shares) != replicas or not all(map(_is_share, shares)):
        raise ValueError(
            f"`batch_split` must be 'auto', or a list of one positive number for each of the {replicas} replicas, "
            f"but got {batch_split!r}."
        )
    return tuple(map(float, shares))


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def shares_of(placement: Placement) -> tuple[float, ...]:
    """Each replica's share of a batch. Without `sync_batch_norm` they would affect results, so "auto" is then even."""
    if not isinstance(placement.batch_split, str):
        return placement.batch_split
    if speeds.are_alike(placement.devices) or not placement.sync_batch_norm:
        return EVEN
    replicas = Counter(device.whole for device in placement.devices)
    repeats = Counter(placement.devices)
    capacities = [capacity_of(device, repeats[device], replicas[device.whole]) for device in placement.devices]
    if len(replicas) == 1:  # slices draw on one memory, wherever the rows go
        return _unless_even([each.rows or 1.0 for each in capacities])
    return balanced(capacities)


def capacity_of(device: Device, on_device: int = 1, on_card: int = 1) -> Capacity:
    """The capacity of one replica, when `on_device` replicas share the device and `on_card` share its card."""
    speed = speeds.relative_speed(device)
    return Capacity(speed and (speed / on_device) ** _SPEED_EXPONENT, (device.memory_total or 1) / on_card)


def balanced(capacities: Sequence[Capacity]) -> tuple[float, ...]:
    """Shares that follow the speeds, as far as memory allows.

    No card gets more rows for each byte that it has than the smallest one gets of an even split. So a batch that fits
    when it is split evenly still fits.
    """
    known = [each.rows for each in capacities if each.rows]
    if len(known) < len(capacities):
        return EVEN
    least = min(each.memory for each in capacities)
    limits = [each.memory / least for each in capacities]  # where an even share is 1
    shares, rows_left, wanted = [0.0] * len(known), float(len(known)), sum(known)
    for replica in sorted(range(len(known)), key=lambda each: limits[each] / known[each]):  # the first to be full
        shares[replica] = min(limits[replica], rows_left * known[replica] / wanted)
        rows_left, wanted = rows_left - shares[replica], wanted - known[replica]
    return _unless_even(shares)


def _unless_even(shares: Sequence[float]) -> tuple[float, ...]:
    return EVEN if math.isclose(min(shares), max(shares)) else tuple(shares)
