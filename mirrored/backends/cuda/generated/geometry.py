"""How a fused kernel iterates over its shape: which axes merge, and how many elements a thread takes at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mirrored.compiler.program import Buffer, Instruction
from mirrored.graph.tensor import Shape

_VECTOR_BYTES = 16
_WIDEST = 8
_WIDEST_COLUMN = 4  # every element of a column has totals and operands in registers
_LEAST_WALK = 8
_LONG_ROW = 1024
_LEAST_ROW = 64
LARGE = 1 << 20  # elements
_SMALL = 1 << 16


class Dim(NamedTuple):
    size: int
    strides: Shape  # of each operand and then each result, in elements


class Geometry(NamedTuple):
    """A kernel's axes. A thread takes `vector` elements of the last `reduced` axis if `along_rows`, else of `kept`."""

    kept: tuple[Dim, ...]
    reduced: tuple[Dim, ...]
    along_rows: bool
    vector: int

    @property
    def fastest(self) -> Dim:
        """The axis along which vectors lie."""
        return (self.reduced if self.along_rows else self.kept)[-1]

    @property
    def tail(self) -> int:
        """How many elements of a row come after its last whole vector."""
        return self.fastest.size % self.vector

    def has_lanes(self, instruction: Instruction) -> bool:
        """Whether threads loop along `reduced`. If not, the kernel is pointwise."""
        return bool(instruction.attrs["kernel"].axes) or self.reduced[0].size > 1

    def counts(self) -> tuple[int, int]:
        """How many places there are along the kept and the reduced axes, a vector counting as one."""
        kept, reduced = (math.prod(dim.size for dim in dims) for dims in (self.kept, self.reduced))
        return (kept, reduced // self.vector) if self.along_rows else (kept // self.vector, reduced)

    def is_packed(self, number: int, buffer: Buffer) -> bool:
        """Whether each vector of this buffer is one aligned chunk of memory."""
        others = [dim.strides[number] for dim in (*self.kept, *self.reduced) if dim is not self.fastest]
        start = buffer.offset // buffer.itemsize
        return self.fastest.strides[number] == 1 and math.gcd(self.vector, start, *others) == self.vector


def geometry_of(instruction: Instruction) -> Geometry:
    shape, axes = instruction.attrs["shape"], instruction.attrs["kernel"].axes
    buffers = (*instruction.inputs, *instruction.outputs)
    strides = [_broadcast_strides(buffer, len(shape)) for buffer in buffers]
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    dims = {axis: Dim(shape[axis], tuple(row[axis] for row in strides)) for axis in long_axes}
    kept = _merged([dim for axis, dim in dims.items() if axis not in axes], len(buffers))
    reduced = _merged([dim for axis, dim in dims.items() if axis in axes], len(buffers))
    if padded := _over_padded_rows(instruction, kept, reduced):
        return padded
    if not axes and (walk := _walk(kept)):
        kept, reduced = tuple(dim for dim in kept if dim is not walk), (walk,)
    geometry = Geometry(kept, reduced, bool(long_axes) and long_axes[-1] in axes, 1)
    geometry = geometry._replace(vector=_vector(instruction, geometry))
    return Geometry(kept[:-1], kept[-1:], True, geometry.vector) if _is_starved(instruction, geometry) else geometry


def _is_starved(instruction: Instruction, geometry: Geometry) -> bool:
    """Whether odd rows leave a pointwise thread so few bytes that it should loop along the row, several at a time."""
    row, is_large = geometry.fastest, math.prod(instruction.attrs["shape"]) >= LARGE
    has_rows = len(geometry.kept) > 1 and row.size >= _LEAST_ROW and set(row.strides) <= {0, 1}
    return is_large and has_rows and geometry.vector <= 2 and not geometry.has_lanes(instruction)


def _vector(instruction: Instruction, geometry: Geometry) -> int:
    """How many consecutive elements a thread takes at once."""
    buffers, shape = (*instruction.inputs, *instruction.outputs), instruction.attrs["shape"]
    if instruction.outputs[0].slot.kind == "state" and math.prod(shape) < _SMALL:
        return 1  # so that small weights of all shapes are updated by one launch
    is_column = geometry.has_lanes(instruction) and not geometry.along_rows
    widest = _WIDEST_COLUMN if is_column and not _is_large_single_sum(instruction) else _WIDEST
    # The first axis is left out so that another batch size needs no other kernel, unless it is a long vector.
    row = shape[0] if len(shape) == 1 and shape[0] >= _SMALL else math.prod(shape[1:])
    return math.gcd(widest, _whole_vector(buffers), geometry.fastest.size, row)


def _is_large_single_sum(instruction: Instruction) -> bool:
    """Whether a large kernel has one float32 total a column, as a bias gradient does, and so registers to spare."""
    totals = [each.dtype for each in instruction.attrs["kernel"].expressions if each.is_reduction]
    return totals == ["float32"] and math.prod(instruction.attrs["shape"]) >= LARGE


def _whole_vector(buffers: Sequence[Buffer]) -> int:
    """How many elements of the largest buffers one load or store instruction moves."""
    largest = max(buffer.size for buffer in buffers)
    return min(_WIDEST, _VECTOR_BYTES // max(buffer.itemsize for buffer in buffers if buffer.size == largest))


def _walk(dims: tuple[Dim, ...]) -> Dim | None:
    """An axis to loop along, so that operands that do not vary there, such as a channel's scale, are read once."""

    def held(dim: Dim) -> int:
        return sum(a == 0 and b != 0 for a, b in zip(dim.strides, dims[-1].strides, strict=True))

    candidates = [dim for dim in dims[1:-1] if dim.size >= _LEAST_WALK] if len(dims) > 2 else dims[:-1]
    return next((dim for dim in candidates if held(dim) > 1), None)


def _over_padded_rows(instruction: Instruction, kept: tuple[Dim, ...], reduced: tuple[Dim, ...]) -> Geometry | None:
    """A geometry of whole vectors and a tail, for long, odd rows with aligned starts, such as padded logits."""
    kernel, buffers = instruction.attrs["kernel"], (*instruction.inputs, *instruction.outputs)
    if not kernel.axes and len(kept) > 1:
        kept, reduced = kept[:-1], kept[-1:]
    elif kernel.axes != (len(instruction.attrs["shape"]) - 1,) or kernel.column_sums:
        return None
    geometry = Geometry(kept, reduced, True, _whole_vector(buffers))
    is_long = geometry.fastest.size >= _LONG_ROW and geometry.tail > 0
    along = [(n, buffer) for n, buffer in enumerate(buffers) if geometry.fastest.strides[n]]
    return geometry if is_long and all(geometry.is_packed(*each) for each in along) else None


def _broadcast_strides(buffer: Buffer, ndim: int) -> Shape:
    return (0,) * (ndim - len(buffer.shape)) + buffer.broadcast_strides


def _merged(dims: list[Dim], buffers: int) -> tuple[Dim, ...]:
    """Merge neighbouring axes wherever every buffer is contiguous across them."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and merged[-1].strides == tuple(stride * dim.size for stride in dim.strides):
            merged[-1] = Dim(merged[-1].size * dim.size, dim.strides)
        else:
            merged.append(dim)
    return tuple(merged) or (Dim(1, (0,) * buffers),)
