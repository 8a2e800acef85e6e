"""Whether a step fits in memory and, when it does not, what batch size or how many cards would do."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from mirrored.backends.base import Backend
from mirrored.compiler.program import Program
from mirrored.devices.device import Device
from mirrored.devices.memory import OutOfMemoryError, budget_of

_SPARE = 0.1  # of a step's memory, for the programs of a short last batch and of validation
_CARD_COUNTS = (2, 3, 4, 6, 8, 16)


class Room(NamedTuple):
    """The bytes that a step and its variables may take on each card. Replicas on one card share them."""

    cards: Sequence[Hashable]  # of each replica
    free: Counter[Hashable]
    bytes_to_feed: Callable[[int], int]

    @staticmethod
    def on(backend: Backend, held: Iterable[int] = ()) -> "Room":
        """The room on the back end's devices, counting the bytes that the step already `held` on each replica."""
        cards = [device.whole for device in backend.devices]
        free = Counter[Hashable]({card: budget_of(card).room() for card in cards})
        for card, nbytes in zip(cards, held, strict=False):
            free[card] += nbytes
        return Room(cards, free, backend.bytes_to_feed)

    @staticmethod
    def on_cards_like(backend: Backend, count: int) -> "Room":
        """The room on `count` empty cards, each with the memory or the limit of the back end's first device."""
        device = backend.devices[0]
        total = device.memory_total if device.kind == "gpu" else None
        each = min(size or sys.maxsize for size in (budget_of(device).limit, total))
        return Room(range(count), Counter(dict.fromkeys(range(count), each)), backend.bytes_to_feed)

    def needed(self, per_replica: Callable[[int], int]) -> Counter[Hashable]:
        """The bytes that each card needs, given a function for those of each replica."""
        total: Counter[Hashable] = Counter()
        for replica, card in enumerate(self.cards):
            total[card] += per_replica(replica)
        return total

    def holds(self, program: Program, with_headroom: bool = False) -> bool:
        """Whether the program and its variables fit on every card."""
        spare = self.headroom(program) if with_headroom else Counter()
        return self.needed(program.bytes_held) + spare <= self.free

    def holds_variables(self, program: Program) -> bool:
        return self.needed(program.state_bytes) <= self.free

    def headroom(self, program: Program) -> Counter[Hashable]:
        """The bytes that a run needs besides its main program: for input batches, results and smaller programs."""

        def on_replica(replica: int) -> int:
            inputs, outputs = (
                sum(buffers[replica].nbytes for slot, buffers in program.bound.items() if slot.kind == kind)
                for kind in ("input", "output")
            )
            return int(_SPARE * program.arena_bytes[replica]) + outputs + self.bytes_to_feed(inputs)

        return self.needed(on_replica)


def shortage(
    backend: Backend,
    program: Program,
    batch: int,
    reached: Counter[Hashable],
    fits_with: Callable[[int], bool],
    fits_on: Callable[[int], bool],
) -> OutOfMemoryError:
    """The error for a program that ran out of memory when it had asked for `reached` bytes.

    `fits_with(size)` tells whether another batch size would fit, and `fits_on(count)` whether that many cards would.
    """
    room = Room.on(backend)
    needed = room.needed(program.bytes_held) | reached
    tightest = max(needed, key=lambda card: needed[card] - room.free[card])
    assert isinstance(tightest, Device)
    size = next(filter(fits_with, (1 << power for power in reversed(range(max(batch - 1, 0).bit_length())))), None)
    advice = f"A batch size of {size} would fit." if size else _without_a_smaller_batch(backend, program, fits_on)
    error = budget_of(tightest).shortage(needed[tightest], f"a step on {batch} row{'s' * (batch != 1)}", advice)
    error.batch_size = size
    return error


def _without_a_smaller_batch(backend: Backend, program: Program, fits_on: Callable[[int], bool]) -> str:
    """The advice for a step that does not fit at any batch size."""
    # Cards that cannot even hold one replica's variables between them are not worth a compilation.
    too_few = max(
        len({d.whole for d in backend.devices}), program.state_bytes(0) // Room.on_cards_like(backend, 1).free[0]
    )
    count = next((count for count in _CARD_COUNTS if count > too_few and fits_on(count)), None)
    remedy = f"It would fit on {count} such cards, under `MirroredStrategy`" if count else "Use a smaller model"
    return (
        f"No smaller batch would fit either. {remedy}, or {'perhaps with ' * bool(count)}an optimizer with less state."
    )
