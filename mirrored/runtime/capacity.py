"""When a step does not fit: how much it needs, and what batch size would do."""

from collections import Counter
from collections.abc import Callable

from mirrored.backends.base import Backend
from mirrored.compiler.program import Program
from mirrored.devices.device import Device
from mirrored.devices.memory import OutOfMemoryError, budget_of

_Trial = Callable[[int], tuple[Program, Counter[Device]]]
_SPARE = 0.1  # of a step's memory, for the programs of a short last batch and of validation


def shortage(
    backend: Backend, program: Program, batch: int, reached: Counter[Device], room_with: _Trial
) -> OutOfMemoryError:
    """The error for a program that ran out of memory when it had asked for `reached` bytes.

    `room_with(size)` gives the program for another batch size and the `room` that loading it leaves, and then
    frees it again. Only loading tells how much scratch memory the libraries want.
    """
    needed, free = _footprint(backend, program) | reached, room(backend)
    tightest = max(needed, key=lambda device: needed[device] - free[device])
    size = _fitting_size(backend, batch, room_with)
    advice = (
        f"A batch size of {size} would fit."
        if size
        else "No smaller batch would fit either. Use a smaller model, or an optimizer with less state."
    )
    error = budget_of(tightest).shortage(needed[tightest], f"a step on {batch} row{'s' * (batch != 1)}", advice)
    error.batch_size = size
    return error


def room(backend: Backend) -> Counter[Device]:
    return Counter({device.whole: budget_of(device).room() for device in backend.devices})


def _footprint(backend: Backend, program: Program) -> Counter[Device]:
    """The bytes that a program and its variables take on each card."""
    total: Counter[Device] = Counter()
    for replica, device in enumerate(backend.devices):
        total[device.whole] += program.bytes_held(replica)
    return total


def _fitting_size(backend: Backend, batch: int, room_with: _Trial) -> int | None:
    """The largest power of two that fits."""
    for power in reversed(range(max(batch - 1, 0).bit_length())):
        try:
            program, left = room_with(1 << power)
        except (MemoryError, ValueError):  # the latter if the model takes only certain batch sizes
            continue
        if all(left[device] >= nbytes for device, nbytes in _headroom(backend, program).items()):
            return 1 << power
    return None


def _headroom(backend: Backend, program: Program) -> Counter[Device]:
    """What a run needs beside its main program."""
    total: Counter[Device] = Counter()
    for replica, device in enumerate(backend.devices):
        inputs, outputs = (
            sum(buffers[replica].nbytes for slot, buffers in program.bound.items() if slot.kind == kind)
            for kind in ("input", "output")
        )
        total[device.whole] += int(_SPARE * program.arena_bytes[replica]) + outputs + backend.bytes_to_feed(inputs)
    return total
