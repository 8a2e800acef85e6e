"""The fake cards: what they are like, and what has happened to them."""

import bisect
import itertools
import os
import uuid
from collections import Counter
from typing import NamedTuple

import numpy as np


class ContextId(NamedTuple):
    card: int  # its place in the machine, whatever number CUDA gives it
    slice: int | None = None
    extra: int | None = None  # tells contexts other than the primary one apart


class Allocation(NamedTuple):
    card: int | None  # None if it is pinned
    data: np.ndarray
    address: int
    number: int


class Traits(NamedTuple):
    model: str
    capability: tuple[int, int]
    memory_total: int
    processors: int = 132
    bus_width: int = 384


def uuid_of(card, prefix="GPU"):
    return f"{prefix}-{uuid.UUID(bytes=bytes([0xA0 + card]) * 16)}"


class Machine:
    """What has happened to the cards, and their surroundings."""

    def __init__(
        self,
        count,
        capability=(9, 0),
        memory_total=1 << 30,
        model="Test Card",
        version=13000,
        computes=False,
        watches=True,
    ):
        self.capability, self.memory_total, self.model, self.version = capability, memory_total, model, version
        names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        self.count, self._numbers = count, itertools.count()
        self.computes = computes  # whether kernels and graphs run, in NumPy
        self.watches = watches  # whether launches are recorded and checked, which takes longer than making them
        self.visible = [c for name in names for c in range(count) if name in (str(c), uuid_of(c), uuid_of(c, "MIG"))]
        self.contexts = set()  # the cards that have one
        self.launches = Counter()  # by ContextId
        self.library_calls = Counter()  # by operation
        self.replays = []  # the stream of each
        self.graphs = []  # the ContextIds that each spans
        self.synchronized = []
        self.peers = set()
        self.buffers = {}  # the Allocations, by address
        self._starts = []  # those addresses, in order
        self.unlike = {}  # card: its Traits, if they are not the machine's
        self.races = []  # in words
        self.is_faulty = False  # whether the test has planted races
        self.programs = {}  # card: the pids of other programs that compute on it
        self.displays = {}  # card: the pids of those that only draw on it
        self.nvlinks = set()  # pairs of cards
        self.corrupting = set()  # (source, target) pairs of cards whose copies deliver zeros
        self.corrupting_from = 0  # bytes, below which those copies are sound
        self.speeds = {}  # bytes a second, for the (source, target) pairs that take time to move them
        self.hanging = set()  # pairs whose copies never end
        self.is_frozen = False  # whether events never pass
        self.refuses_conditionals = False  # as nodes of a graph
        self.islands = [range(count)]  # groups of cards that can be peers
        self.levels = {}  # pair of cards, lower first: NVML's common ancestor, if it is not a host bridge
        self.most_peers = count
        self.captured_copies = Counter()  # by (source, target), where None is the host

    def traits(self, card):
        return self.unlike.get(card) or Traits(self.model, self.capability, self.memory_total)

    def attribute(self, number, card):
        _, (major, minor), _, processors, bus_width = self.traits(card)
        return {13: 1_700_000, 16: processors, 36: 9_500_000, 37: bus_width, 75: major, 76: minor}[number]

    def can_reach(self, card, peer):
        assert card != peer
        return any(card in island and peer in island for island in self.islands)

    def corrupts(self, pair, nbytes):
        return pair in self.corrupting and nbytes >= self.corrupting_from

    def level(self, *pair):
        return self.levels.get(tuple(sorted(pair)), 30)

    def bytes_on(self, card):
        return sum(each.data.nbytes for each in list(self.buffers.values()) if each.card == card)

    def allocate(self, card, nbytes):
        data = np.zeros(nbytes, np.uint8)
        self.buffers[data.ctypes.data] = Allocation(card, data, data.ctypes.data, next(self._numbers))
        bisect.insort(self._starts, data.ctypes.data)
        return data.ctypes.data

    def free(self, address):
        self._starts.remove(address)
        return self.buffers.pop(address)

    def allocation(self, address):
        starts = self._starts.copy()  # a finalizer may change it at any time
        home = self.buffers.get(starts[bisect.bisect_right(starts, address) - 1])
        assert home, f"no memory has the address {address:#x}"
        assert home.address <= address < home.address + home.data.nbytes, f"no memory has the address {address:#x}"
        return home

    def bytes_at(self, address):
        """From there to the end of its allocation."""
        home = self.allocation(address)
        return home.data[address - home.address :]
