"""A compiled step, as plain data that either back end can run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from mirrored.compiler.layouts import Partial, Sharded
from mirrored.compiler.policy import FASTEST, MemoryPolicy
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES, Primitive
from mirrored.graph.tensor import Array, Shape

ALIGNMENT = 256  # what cuBLASLt and cuDNN assume of their operands
SMALL_COPY_BYTES = 1 << 16  # up to which a copy within a card, or to or from the host, is a kernel


class Slot(NamedTuple):
    """A piece of memory that each replica has.

    "input", "output", "state" and "constant" slots are bound by address when the program is loaded.
    "temporary" and "exchange" ones lie in the "arena". The latter, which peers read, are never reused later in the
    step, so nothing has to wait for a slow peer to finish with one.
    """

    kind: str
    number: int = 0
    dtype: str = ""  # tells a variable's half-precision copy from the variable


ARENA = Slot("arena")
HOST = Slot("host")  # pinned memory, where a replica leaves data for those that have no link to it


def aligned(nbytes: int) -> int:
    """`nbytes`, rounded up to a multiple of ALIGNMENT."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@lru_cache(1024)
def dense_strides(shape: Shape) -> Shape:
    """The strides of a contiguous tensor in C order, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(4096)
def _reach(shape: Shape, strides: Shape, dtype: str) -> tuple[int, int]:
    """The bytes that a view covers, counted from its first element."""
    low = high = 0
    for size, stride in zip(shape, strides, strict=True):
        low, high = low + min(stride, 0) * (size - 1), high + max(stride, 0) * (size - 1)
    return low * dtypes.ITEMSIZE[dtype], (high + 1) * dtypes.ITEMSIZE[dtype]


class Buffer(NamedTuple):
    """A strided view of one replica's slot. `offset` is in bytes and `strides` are in elements."""

    replica: int
    slot: Slot
    offset: int
    shape: Shape
    strides: Shape
    dtype: str

    @staticmethod
    @lru_cache(1 << 14)  # so that the steps for different shapes share their variables' buffers
    def dense(replica: int, slot: Slot, shape: Shape, dtype: str, offset: int = 0) -> "Buffer":
        return Buffer(replica, slot, offset, shape, dense_strides(shape), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def broadcast_strides(self) -> Shape:
        """The strides, with 0 for each axis of size 1, so that any index along it reads the same element."""
        return tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))

    def span(self) -> tuple[int, int]:
        """The range of bytes that it covers in its slot, as start and stop."""
        low, high = _reach(self.shape, self.strides, self.dtype)
        return self.offset + low, self.offset + high

    def is_at(self, other: "Buffer") -> bool:
        """Whether each element is in the same place as in `other`, which has the same shape."""
        steps = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.slot, self.offset) == (other.slot, other.offset) and all(n == 1 or a == b for n, a, b in steps)

    def along(self, axis: int, picked: range) -> "Buffer":
        """The elements at these indices of one axis."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + picked.start * strides[axis] * self.itemsize
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step
        return Buffer(self.replica, self.slot, offset, tuple(shape), tuple(strides), self.dtype)


Places = Sequence[Buffer]  # where one piece of data is on each of a program's replicas
# A replica's bound slot or arena, the start and stop of some bytes in it, and whether they are written.
Extent = tuple[tuple[int, Slot], int, int, bool]

# The staging stream copies to the host what other replicas' exchange streams fetch from there.
MAIN_STREAM, EXCHANGE_STREAM, SIDE_STREAM, STAGING_STREAM = range(4)


class StreamId(NamedTuple):
    """A replica's stream. Its instructions run in order; only `waits` order one stream with another."""

    replica: int
    role: int = MAIN_STREAM


@dataclass(eq=False)
class Instruction:
    """One use of a primitive on particular buffers. `op` is its name, by which a back end finds the kernel."""

    op: str
    stream: StreamId
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    waits: tuple[int, ...] = ()  # positions of instructions on other streams that must finish first
    is_replicated: bool = False  # whether every replica computes the same, and so must come to the same bits
    scope: str = ""  # the layer that it works for, if that is known

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES[self.op]

    @property
    def bodies(self) -> Sequence[list["Instruction"]]:
        """The bodies of a loop or a branch. A linearized program has no such instructions."""
        return self.attrs.get("bodies", ())

    @property
    def has_effect(self) -> bool:
        """Whether it writes anything. On a replica that has no rows, most instructions do not."""
        return any(0 not in y.shape for y in self.outputs)

    def accesses(self) -> list[tuple[Buffer, bool]]:
        """Each buffer that has elements, and whether it is written."""
        read = [(buffer, False) for buffer in self.inputs if 0 not in buffer.shape]
        return read + [(buffer, True) for buffer in self.outputs if 0 not in buffer.shape]

    def after(self, waits: Iterable[int]) -> "Instruction":
        """A copy with these `waits`."""
        work = self.op, self.stream, self.inputs, self.outputs, self.attrs
        return Instruction(*work, tuple(waits), self.is_replicated, self.scope)

    def shifted(self, places: int) -> "Instruction":
        """A copy for a list in which every position is greater by `places`."""
        return self.after(position + places for position in self.waits) if self.waits and places else self


class BasicBlock(NamedTuple):
    """Instructions that always run together. The program starts with the first block, and ends after the last.

    An instruction that the host runs has a block to itself.
    """

    positions: range
    successors: tuple[int, ...]  # blocks, by number. If there are several, the value in SELECTOR picks one.


HOST_CALL_SLOT = "host_call"  # the kind of slot for an operand or a result of a primitive that the host runs
SELECTOR = Buffer.dense(0, Slot("selector"), (), "int32")


def with_repeats(instructions: Iterable[Instruction], times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each plain instruction, and how often it runs. The body of a `while`, and every branch, count once."""
    for instruction in instructions:
        if not instruction.bodies:
            yield instruction, times
        for body in instruction.bodies:
            yield from with_repeats(body, times * len(instruction.attrs.get("steps", [0])))


@dataclass(eq=False)
class Program:
    """The instructions of all the replicas in one process, and the memory that they use."""

    instructions: list[Instruction]  # in one legal order
    shards: tuple[range, ...]  # each replica's rows of the batch
    constants: dict[Slot, Array]
    bound: dict[Slot, tuple[Buffer, ...]]  # each input, output and state slot, on each replica
    split_outputs: set[Slot]  # outputs of which each replica has only its rows
    host_bytes: list[int]
    spread: dict[int, Sharded | Partial] = field(default_factory=dict)  # by number, state that no replica keeps whole
    completed: frozenset[Slot] = frozenset()  # except for these dtypes of it, which the step ends by gathering
    sharded_state: dict[int, Sharded] = field(default_factory=dict)  # state whose slot holds only the replica's part
    policy: MemoryPolicy = FASTEST
    arena_bytes: list[int] = field(default_factory=list)
    offsets: dict[tuple[int, Slot], int] = field(default_factory=dict)  # by replica, for what lies in the arena
    basic_blocks: tuple[BasicBlock, ...] = ()  # none if it has no `while` and no branch

    def part(self, block: BasicBlock) -> "Program":
        """One basic block, as a program of its own in the same memory."""
        instructions = [self.instructions[position].shifted(-block.positions.start) for position in block.positions]
        return replace(self, instructions=instructions, basic_blocks=())

    def locate(self, buffer: Buffer) -> tuple[Slot, int]:
        """The bound slot or the arena that holds the buffer's slot, and where in it that starts."""
        offset = self.offsets.get((buffer.replica, buffer.slot))
        return (buffer.slot, 0) if offset is None else (ARENA, offset)

    def extents(self, instruction: Instruction) -> list[Extent]:
        """The bytes that the instruction touches, once memory is planned."""
        found = []
        for buffers, writes in ((instruction.inputs, False), (instruction.outputs, True)):
            for replica, slot, start, shape, strides, dtype in buffers:
                if 0 not in shape:
                    block, (low, high) = (replica, slot), _reach(shape, strides, dtype)
                    if (offset := self.offsets.get(block)) is not None:
                        block, start = (replica, ARENA), start + offset
                    found.append((block, start + low, start + high, writes))
        return found

    def state_bytes(self, replica: int) -> int:
        """The bytes that the variables take on a replica's device, with their 16-bit copies."""
        return sum(buffers[replica].nbytes for slot, buffers in self.bound.items() if slot.kind == "state")

    def bytes_held(self, replica: int) -> int:
        """The bytes that the program and its variables take on a replica's device."""
        constants = sum(value.nbytes for value in self.constants.values())
        return self.arena_bytes[replica] + constants + sum(buffers[replica].nbytes for buffers in self.bound.values())

    def __str__(self) -> str:
        def show(buffers: tuple[Buffer, ...]) -> str:
            return ", ".join(f"{b.slot.kind[0]}{b.slot.number}:{b.dtype}{list(b.shape)}" for b in buffers)

        return "\n".join(
            f"{position:4} {i.stream.replica}.{i.stream.role} {show(i.outputs)} = {i.attrs.get('kernel', i.op)}"
            f"({show(i.inputs)}){f' after {i.waits}' if i.waits else ''}"
            for position, i in enumerate(self.instructions)
        )
