"""Sharing a machine's cards with other processes."""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from numbers import Real
from typing import Self

from mirrored.devices import cards, discovery, locks, nvml
from mirrored.devices.device import Device, check_count

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 2.0  # a longer wait is announced


class Claim(Sequence[Device]):
    """GPUs that this process holds until it calls `release`, leaves the `with` block or exits."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self.devices = tuple(devices)
        self._held = True

    def release(self) -> None:
        """Let other processes claim the cards. A second call does nothing."""
        if self._held:
            self._held = False
            claims = discovery.selection().claims
            claims[:] = [each for each in claims if each is not self]
            for gpu in self.devices:
                locks.release(gpu)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __getitem__(self, index: int) -> Device:  # type: ignore[override]
        return self.devices[index]

    def __iter__(self) -> Iterator[Device]:
        return iter(self.devices)

    def __len__(self) -> int:
        return len(self.devices)

    def __repr__(self) -> str:
        return f"Claim({[gpu.name for gpu in self.devices]})"


def claim_devices(
    count: int = 1, *, timeout: float | None = None, devices: Iterable[discovery.Name] | None = None
) -> Claim:
    """Wait until `count` GPUs are free, and hold them against other processes. They become the visible ones.

    A card is free if no other process has claimed it or computes on it. The cards are taken all at once, and are the
    best-linked of the free ones. Claims are advisory: they keep out only processes that claim too. They need Linux.

    - `count`: how many GPUs to claim. Asking for more than there are raises ValueError.
    - `timeout`: the seconds to wait before raising TimeoutError. None waits for ever.
    - `devices`: the GPUs to choose from, by default all the visible ones.

    Returns a `Claim`, a sequence of devices that is also a context manager.

    ```pycon
    >>> with mirrored.claim_devices(2, timeout=600) as gpus:  # doctest: +SKIP
    ...     strategy = mirrored.MirroredStrategy(gpus)

    ```
    """
    check_count("count", count)
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise ValueError(f"`timeout` must be a number of seconds or None, but got {timeout!r}.")
    named = discovery.list_devices("gpu") if devices is None else discovery.resolve(devices)
    gpus = list(dict.fromkeys(gpu.whole for gpu in named if gpu.kind == "gpu"))
    if count > len(gpus):
        known = ", ".join(gpu.name for gpu in gpus) or "none"
        raise ValueError(f"Cannot claim {count} GPU{'s' * (count > 1)}: those to choose from are: {known}.")
    claim = hold(gpus, count, timeout, occupant)
    discovery.selection().claims.append(claim)
    return claim


def release_all() -> None:
    """Release every claim that `claim_devices` has made in this process."""
    for claim in discovery.selection().claims.copy():
        claim.release()


def hold(gpus: Sequence[Device], count: int, timeout: float | None, obstacle: Callable[[Device], str | None]) -> Claim:
    """Wait for `count` of `gpus` that have no `obstacle`, and lock them."""
    started, announced = time.monotonic(), False
    while True:
        obstacles = {gpu: obstacle(gpu) for gpu in gpus}
        while len(free := [gpu for gpu in gpus if not obstacles[gpu]]) >= count:
            group = best_linked(free, count)
            if not (failure := _lock_all(group)):
                return Claim(group)
            obstacles.update(failure)
        state = "; ".join(f"{gpu.name} {reason or 'is free'}" for gpu, reason in obstacles.items())
        waited = time.monotonic() - started
        if waited >= (math.inf if timeout is None else timeout):
            raise TimeoutError(f"Could not claim {count} GPU{'s' * (count > 1)} within {timeout} s: {state}.")
        if waited > _QUIET_SECONDS and not announced:
            announced = True
            print(f"Waiting for {count} free GPU{'s' * (count > 1)}: {state}.", file=sys.stderr)
        time.sleep(_POLL_SECONDS)


def claimant(gpu: Device) -> str | None:
    """A phrase that names the other process that has claimed the card, or None if there is none."""
    pid = locks.holder(gpu)
    return None if pid is None else f"is claimed by {_process(pid)}"


def occupant(gpu: Device) -> str | None:
    """A phrase that names another process that has claimed the card or computes on it, or None."""
    if locks.is_ours(gpu):
        return None
    return claimant(gpu) or next((f"is in use by {_process(pid)}" for pid in _other_programs(gpu)), None)


def warn_if_taken(devices: Iterable[Device], obstacle: Callable[[Device], str | None], stacklevel: int = 3) -> None:
    """Warn about each of these GPUs for which `obstacle` gives a reason."""
    gpus = dict.fromkeys(device.whole for device in devices if device.kind == "gpu")
    if taken := [f"{gpu.name} {reason}" for gpu in gpus if (reason := obstacle(gpu))]:
        warnings.warn(
            f"{'; '.join(taken)}. Sharing a card slows both jobs and may exhaust its memory. "
            "`with mirrored.claim_devices(n):` waits for free ones.",
            stacklevel=stacklevel,
        )


def environment_for(devices: Sequence[Device]) -> dict[str, str]:
    """The environment for a child process that is to see only these devices, numbered from 0, under our claim."""
    uuids = list(dict.fromkeys(device.uuid for device in devices if device.uuid))
    environment = {name: value for name, value in os.environ.items() if name != "MIRRORED_DEVICES"}
    if any(device.part for device in devices):
        names = (gpu.name.replace(gpu.whole.name, str(gpu.uuid)) for gpu in devices)
        environment["MIRRORED_DEVICES"] = ",".join(names)
    return environment | dict.fromkeys(("CUDA_VISIBLE_DEVICES", locks.INHERITED), ",".join(uuids))


def best_linked(gpus: Sequence[Device], count: int) -> tuple[Device, ...]:
    """The `count` GPUs whose worst link is best."""
    if count in (1, len(gpus)):
        return tuple(gpus[:count])
    ranks = {(a, b): nvml.LINKS.index(nvml.link(gpus[a], gpus[b])) for a, b in combinations(range(len(gpus)), 2)}
    groups = combinations(range(len(gpus)), count)
    best = max(groups, key=lambda group: sorted(ranks[pair] for pair in combinations(group, 2)))
    return tuple(gpus[number] for number in best)


def _lock_all(gpus: Sequence[Device]) -> dict[Device, str]:
    """Lock all the cards or none. Returns the card that could not be locked and why, or an empty dict."""
    held: list[Device] = []
    try:
        for gpu in sorted(gpus, key=lambda gpu: str(gpu.uuid)):  # in one order, so that of two rivals one wins
            try:
                if not locks.acquire(gpu):
                    return {gpu: "has just been claimed by another process"}
            except OSError as error:
                return {gpu: f"has a lock file that cannot be used ({error}); remove it, or set MIRRORED_LOCKS"}
            held.append(gpu)
        held.clear()
        return {}
    finally:
        for gpu in held:
            locks.release(gpu)


def _other_programs(gpu: Device) -> list[int]:
    """The ids of the other processes that compute on the card."""
    pids = nvml.computing_processes(gpu)
    if os.getpid() in pids:
        return [pid for pid in pids if pid != os.getpid()]
    # Inside a container NVML gives the host's numbers, and one of those may be this very process.
    return pids[1:] if pids and cards.has_context(gpu) else pids


def _process(pid: int) -> str:
    try:
        import pwd

        return f"process {pid} of {pwd.getpwuid(os.stat(f'/proc/{pid}').st_uid).pw_name}"
    except (ImportError, KeyError, OSError):
        return f"process {pid}" if pid else "another process"
