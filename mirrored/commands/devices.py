"""The `devices` and `run` commands."""

import ctypes
import os
import signal
import subprocess
from functools import partial

from mirrored.devices import claims, discovery, links
from mirrored.devices.device import Device
from mirrored.presentation import format_table

_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


def show() -> int:
    gpus = discovery.list_devices("gpu")
    header = ("device", "model", "capability", "free/total GiB", "uuid", "state")
    print(format_table([header, *map(_row, discovery.list_devices())]))
    if not gpus:
        print("No GPU is visible.")
    elif len(gpus) > 1:
        print(f"\n{links.topology(gpus)}")
    return 0


def run(gpus: int, timeout: float | None, command: list[str]) -> int:
    """Claim GPUs and run the command on them. Returns its exit status, as a shell would report it."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("`run` needs a command, as in: mirrored run --gpus 2 -- python train.py")
    with claims.claim_devices(gpus, timeout=timeout) as claim:
        # If this process is killed the claim ends, and so must the command.
        end_with_us = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
        child = subprocess.Popen(command, env=claims.environment_for(claim), preexec_fn=end_with_us)
        status = _wait_passing_signals(child)
    return status if status >= 0 else 128 - status


def _wait_passing_signals(child: "subprocess.Popen[bytes]") -> int:
    def pass_on(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # a terminal has sent Ctrl-C to both of us
            child.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _row(device: Device) -> tuple[str, ...]:
    memory = "/".join("?" if n is None else f"{n / 2**30:.1f}" for n in (device.memory_free, device.memory_total))
    if device.kind == "cpu":
        return device.name, "", "", memory, "", ""
    state = (claims.occupant(device) or "free").removeprefix("is ")
    return device.name, device.model, "{}.{}".format(*device.capability), memory, str(device.uuid), state
