"""The interface that the NumPy and CUDA back ends implement."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.compiler.program import HOST, Instruction, Program, Slot
from mirrored.config import Settings
from mirrored.devices.device import Device
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Node, Shape

Block = Any  # a back end's own handle on some memory, which lives as long as the handle. It has `.nbytes`.
Blocks = Mapping[tuple[int, Slot], Block]  # by replica
Rows = range | Array  # which rows of an array, in which order

CHUNK_BYTES = 4 << 20  # small batches are uploaded several at a time
CHUNKS_IN_FLIGHT = 3
_LONGEST_ROW = 1 << 31  # the limit, in bytes, on a row in `gather`


class Transfer(NamedTuple):
    """One array's part in a `gather`."""

    source: Block
    target: Block
    row_bytes: int


class Workspace:
    """Scratch memory that holds nothing between steps, so programs that never run at once can share it."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._blocks: dict[tuple[int, Slot], Block] = {}
        self.users: WeakSet[Any] = WeakSet()  # the functions whose steps it is for

    def reserve(self, replica: int, slot: Slot, nbytes: int) -> Block:
        """A block of at least `nbytes`. Programs that were bound to a smaller one keep theirs."""
        block = self._blocks.get((replica, slot))
        if block is None or block.nbytes < nbytes:
            allocate = self.backend.allocate_on_host if slot == HOST else self.backend.allocate_for_program
            block = self._blocks[replica, slot] = allocate(replica, nbytes)
        return block

    def bytes_on(self, replica: int) -> int:
        return sum(block.nbytes for (owner, slot), block in self._blocks.items() if owner == replica and slot != HOST)

    def clear(self) -> None:
        """Free all the memory, and unload the steps that are bound to it."""
        self.backend.synchronize()
        for user in self.users:
            user.forget_steps()
        self._blocks = {}

    def copy(self) -> "Workspace":
        """A workspace with the same blocks, which can grow without changing this one."""
        other = Workspace(self.backend)
        other.adopt(self)
        return other

    def adopt(self, other: "Workspace") -> None:
        """Replace this workspace's blocks with those of `other`."""
        self._blocks = dict(other._blocks)


class Backend(ABC):
    """Memory and execution for a group of replicas. Calls may be asynchronous, but take effect in order."""

    def __init__(self, devices: tuple[Device, ...], group: ProcessGroup = ALONE) -> None:
        self.devices = devices
        self.group = group  # the workers that its programs exchange with

    @abstractmethod
    def has_kernel(self, node: Node) -> bool:
        """Whether the node can run as it is. If not, the compiler uses its primitive's decomposition."""

    @abstractmethod
    def room_for_data(self) -> int:
        """How many bytes of a data set each device should keep between epochs."""

    @abstractmethod
    def bytes_to_feed(self, batch_bytes: int) -> int:
        """How much of a device's memory to leave free for streaming batches of this size to a replica."""

    def expect_uploads(self, nbytes: int) -> None:  # noqa: B027
        """Prepare for a stream of uploads, of which this many bytes will be in flight at a time."""

    @abstractmethod
    def allocate(self, replica: int, nbytes: int) -> Block:
        """Allocate device memory, which any replica on the same device can use."""

    def allocate_for_program(self, replica: int, nbytes: int) -> Block:
        """Allocate memory for variables or programs, which counts towards the limit even on the CPU."""
        return self.allocate(replica, nbytes)

    @abstractmethod
    def allocate_on_host(self, replica: int, nbytes: int) -> Block:
        """Allocate host memory that a program can copy to and from on every replica."""

    @abstractmethod
    def view(self, replica: int, block: Block, shape: Shape, dtype: str) -> Any:
        """The block as a NumPy or CuPy array, which keeps it alive."""

    @abstractmethod
    def load(self, program: Program, blocks: Blocks, workspace: Workspace, settings: Settings) -> Callable[[], None]:
        """A function that runs the program once on these blocks, and times it if there is a `spans.recorder`."""

    def solver(self, instruction: Instruction, blocks: Blocks) -> Callable[[], bool] | None:
        """A function that runs this host call on the device and returns whether it could, or None if there is none."""
        return None

    def run_now(self, instruction: Instruction, blocks: Mapping[Slot, Block]) -> None:
        """Run one kernel that needs no scratch memory, on blocks of its replica. That is quicker than loading it."""
        if instruction.has_effect:
            program = Program([instruction], (), {}, {}, set(), [])
            self._run_now(program, {(instruction.stream.replica, slot): block for slot, block in blocks.items()})

    @abstractmethod
    def _run_now(self, program: Program, blocks: Blocks) -> None: ...

    @abstractmethod
    def write(self, replica: int, block: Block, array: Array) -> None: ...

    @abstractmethod
    def download(self, replica: int, block: Block, out: Array) -> None:
        """Copy into a dense array, which is filled by the next `synchronize`."""

    @abstractmethod
    def upload(self, array: Array, rows: Rows, dtype: str, targets: Sequence[Block], start: int) -> Callable[[], None]:
        """Start putting rows of `array` in every target, from its row `start` on.

        Call the function that it returns before changing the array, and before queueing work that reads the targets.
        This overlaps work that was queued before it, which therefore must not use those rows of the targets.
        """

    @abstractmethod
    def gather(self, replica: int, transfers: Sequence[Transfer], rows: range, index: Block | None) -> None:
        """Fill each target with its source's `rows`, or with those that `rows` of an int64 `index` name."""

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """A function that waits for the programs that have been started so far."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def copy(self, replica: int, pairs: Sequence[tuple[Block, Block]]) -> None:
        """Copy each source block to the start of its target, on one replica."""
        small = [Transfer(source, target, source.nbytes) for source, target in pairs if source.nbytes < _LONGEST_ROW]
        self.gather(replica, small, range(1), None)
        for source, target in pairs:
            if source.nbytes >= _LONGEST_ROW:
                row_bytes = math.gcd(source.nbytes, _LONGEST_ROW // 2)
                self.gather(replica, [Transfer(source, target, row_bytes)], range(source.nbytes // row_bytes), None)

    def read(self, replica: int, block: Block, shape: Shape, dtype: str) -> Array:
        """Download a block as a new array, and wait for it."""
        out = np.empty(shape, dtypes.to_numpy(dtype))
        self.download(replica, block, out)
        self.synchronize()
        return out
