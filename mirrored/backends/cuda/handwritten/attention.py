"""Launches of `kernels/attention*.cu`."""

import math
import struct
from collections.abc import Iterator
from itertools import accumulate, product

import numpy as np

from mirrored.backends.cuda.handwritten.attention_source import Operands, source
from mirrored.backends.cuda.handwritten.attention_tiling import Problem, Role, Tiling, tilings
from mirrored.backends.cuda.launches import BUSY_BLOCKS, Address, KernelLaunch, Target, blocks_for, pack
from mirrored.compiler.program import Buffer, Instruction, aligned
from mirrored.graph.attention import RESERVE_PADDING
from mirrored.graph.tensor import Node, Tensor

_CACHE_BYTES = 24 << 20  # a nominal L2 size, which affects only the order of blocks
_MOST_SCRATCH_RESERVE_BYTES = 128 << 20
_HEADS_FIELDS = 8 * 6  # the fields of the `Heads` structs at the start of `Args`
_DRAW_BITS = 24  # of `uniform`


def fits(node: Node, capability: tuple[int, int]) -> bool:
    """Whether such a card can run this attention or its gradient.

    A gradient never fits unless its attention does, since it reads the reserve that only the kernel fills.
    """
    q, k, v = node.inputs[:3]
    if node.attrs.get("of_bias") and node.inputs[6].shape[3] == 1:  # such a bias changes nothing, and is never learnt
        return False
    problem, sizes_fit = _problem(q, k, v, capability), all(0 < x.size < 1 << 31 for x in node.inputs)
    return q.shape[1] > 1 and sizes_fit and all(tilings(problem, is_gradient) for is_gradient in (False, True))


def attention(instruction: Instruction, address: Address, target: Target) -> Iterator[KernelLaunch]:
    """The launches for attention, or for its gradient."""
    operands = Operands(instruction)
    first, *others = _Launcher(operands, address, target).launches()
    yield first._replace(zeroes_scratch=operands.bias_gradient is not None)
    yield from others


def _problem(q: Tensor | Buffer, k: Tensor | Buffer, v: Tensor | Buffer, capability: tuple[int, int]) -> Problem:
    return Problem(q.dtype, max(q.shape[3], v.shape[3]), max(q.shape[1], k.shape[1]), capability)


class _Launcher:
    def __init__(self, x: Operands, address: Address, target: Target) -> None:
        self.x, self.address, self.target = x, address, target
        q, k, v = x.heads[:3]
        self.tilings = tilings(_problem(q, k, v, target.capability), x.is_gradient) or []
        self.mask_stack = [max((mask.shape[axis] for mask in x.masks), default=0) for axis in (0, 1)]
        self.shares_bias_sums = bool(x.bias and x.bias_gradient and x.bias.shape[0] == 1 and x.bias.shape[2] > 1)
        self.scratch_reserve_bytes = self._scratch_reserve_bytes()
        self.turn = self._turn()
        self.summed_rows = self.turn if self.shares_bias_sums else x.batch
        *self.scratch_offsets, self.scratch_bytes = accumulate(map(aligned, self._scratch_sizes()), initial=0)

    def launches(self) -> Iterator[KernelLaunch]:
        batch = range(self.x.batch)
        for tiling in self.tilings if self.x.masks else ():
            yield self._launch("attention_survey", tiling, self._surveyed_tiles(tiling), batch)
        for rows, tiling in product((batch[start : start + self.turn] for start in batch[:: self.turn]), self.tilings):
            launch = self._launch(tiling.role.kernel, tiling, len(rows) * self._blocks_a_row(tiling), rows)
            yield launch._replace(shared_bytes=tiling.shared_bytes)
        if self.x.bias_gradient:
            blocks = blocks_for(self.x.bias_gradient.size, 32 * self.tilings[-1].warps)
            yield self._launch("attention_bias_grad", self.tilings[-1], blocks, batch[: self.summed_rows])

    def _launch(self, name: str, tiling: Tiling, blocks: int, rows: range) -> KernelLaunch:
        recorder = Role.RESULT if self.x.reserve else Role.QUERY_GRAD if self.scratch_reserve_bytes else None
        text, args = source(self.x, tiling, recorder, self.target), self._args(tiling, rows)
        return KernelLaunch(text, name, (blocks, 1), (32 * tiling.warps, 1), args, self.scratch_bytes)

    def _blocks_a_row(self, tiling: Tiling) -> int:
        x = self.x
        heads, length = (x.key_heads, x.keys) if tiling.role.owns_keys else (x.query_heads, x.queries)
        return heads * blocks_for(length, tiling.rows)

    def _surveyed_tiles(self, tiling: Tiling) -> int:
        rows, columns = (self.x.keys, self.x.queries) if tiling.role.owns_keys else (self.x.queries, self.x.keys)
        return math.prod(self.mask_stack) * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.step)

    def _scratch_reserve_bytes(self) -> int:
        """The bytes of dropout bits that the gradient's first kernel leaves for its second, for each row."""
        x = self.x
        # For a query with every key masked, the second kernel visits tiles that the first skips.
        is_wanted = x.is_gradient and x.random and not x.reserve and not x.has_blind_looking_everywhere
        tiles = blocks_for(x.queries, RESERVE_PADDING) * blocks_for(x.keys, RESERVE_PADDING)
        nbytes = x.query_heads * tiles * RESERVE_PADDING**2 // 8
        is_possible = nbytes <= _MOST_SCRATCH_RESERVE_BYTES and all(tiling.fills_words for tiling in self.tilings)
        return nbytes if is_wanted and is_possible else 0

    def _turn(self) -> int:
        """How many rows of the batch run in one launch. It is limited if scratch memory grows with queries x keys."""
        limits = [self.x.batch]
        if self.shares_bias_sums:
            limits.append(blocks_for(2 * BUSY_BLOCKS, self._blocks_a_row(self.tilings[0])))
        if self.scratch_reserve_bytes:
            limits.append(_MOST_SCRATCH_RESERVE_BYTES // self.scratch_reserve_bytes)
        return min(limits)

    def _scratch_sizes(self) -> list[int]:
        """The bytes for each kernel's mask survey, the statistics, the bias's gradient and dropout's bits."""
        x = self.x
        queries, keys = 16 * blocks_for(x.queries, 16), 64 * blocks_for(x.keys, 64)
        statistics = (3 if x.bias else 2) * x.batch * queries if x.is_gradient else 0
        sums = self.summed_rows * (queries if x.bias_gradient.shape[2] > 1 else 1) * keys if x.bias_gradient else 0
        of_floats = [4 * x.query_heads * count for count in (statistics, sums)]
        return [*map(self._surveyed_tiles, self.tilings), *of_floats, self.turn * self.scratch_reserve_bytes]

    def _args(self, tiling: Tiling, rows: range) -> bytes:
        x = self.x
        fields = [field for each in x.heads for field in (self.address(each), each.shape[1], *each.strides)]
        fields += [0] * (_HEADS_FIELDS - len(fields))
        fields += [self.address(x.log_totals), self.address(x.reserve) if x.reserve else 0]
        fields += list(map(self.address, x.random)) or [0, 0]
        fields += [rows.start, len(rows), x.query_heads, x.query_heads // x.key_heads, x.queries, x.keys]
        head_bytes = max(each.nbytes // (each.shape[0] * each.shape[2]) for each in x.heads)
        fields += [*self.mask_stack, blocks_for(_CACHE_BYTES, 2 * head_bytes), x.reach]
        fields += [_float_field(x.attrs["scale"]), _float_field(x.attrs.get("soft_cap") or 0)]
        fields += _dropout_fields(x.attrs.get("dropout", 0))
        fields += [self.scratch_offsets[self.tilings.index(tiling)], *self.scratch_offsets[-3:]]
        masks: list[Buffer | None] = [*x.masks] or [None]  # C++ has no empty arrays
        return pack(*fields) + b"".join(map(self._pairs, (x.bias_gradient, x.bias, *masks)))

    def _pairs(self, x: Buffer | None) -> bytes:
        """The kernel's `Pairs` struct for a mask or a bias."""
        if x is None:
            return pack(0, 0, 0, 0, 0)
        return pack(self.address(x), *x.broadcast_strides)


def _float_field(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _dropout_fields(rate: float) -> list[int]:
    """The scale for kept weights, and the largest upper word of a draw that drops. Both round as the graph does."""
    gain = 1 / float(np.float32(1 - rate)) if rate < 1 else 0
    dropping_draws = max(1, math.ceil(float(np.float32(rate)) * 2**_DRAW_BITS))
    return [_float_field(gain), (dropping_draws << 32 - _DRAW_BITS) - 1]
