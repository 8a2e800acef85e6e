"""Launches of `kernels/attention*.cu`."""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from mirrored.backends.cuda.attention_tiling import Problem, Role, Tiling, tilings
from mirrored.backends.cuda.launches import BUSY_BLOCKS, Address, KernelLaunch, Target, blocks_for, pack, source_of
from mirrored.compiler.program import Buffer, Instruction, aligned
from mirrored.graph.attention import RESERVE_PADDING
from mirrored.graph.tensor import Node, Tensor

_CACHE_BYTES = 24 << 20  # it decides only the order of blocks
_DRAW_BITS = 24  # of `uniform`


def fits(node: Node, capability: tuple[int, int]) -> bool:
    """Whether such a card can run this attention or its gradient. It is both or neither, as they share the reserve."""
    q, k, v = node.inputs[:3]
    if node.attrs.get("of_bias") and node.inputs[6].shape[3] == 1:  # such a bias changes nothing, and is never learnt
        return False
    problem = _problem(q, k, v, capability)
    return q.shape[1] > 1 and all((q.size, v.size, tilings(problem, False), tilings(problem, True)))


def fits_in_half_precision(node: Node, capability: tuple[int, int]) -> bool:
    return node.inputs[0].dtype != "float32" and fits(node, capability)


def attention(instruction: Instruction, address: Address, target: Target) -> Iterator[KernelLaunch]:
    """Either direction."""
    call = _Call(instruction, address, target)
    launches = [launch for tiling in call.tilings for launch in call.launches(tiling)]
    yield launches[0]._replace(zeroes_scratch=call.bias_gradient is not None)
    yield from launches[1:]
    if call.bias_gradient:
        last = call.tilings[-1]
        blocks = blocks_for(call.bias_gradient.size, 32 * last.warps)
        yield call.launch("attention_bias_grad", last, blocks, range(call.summed_batches))


def _problem(q: Tensor | Buffer, k: Tensor | Buffer, v: Tensor | Buffer, capability: tuple[int, int]) -> Problem:
    return Problem(q.dtype, max(q.shape[3], v.shape[3]), max(q.shape[1], k.shape[1]), capability)


class _Call:
    """An instruction's operands by name, and what its kernels share."""

    def __init__(self, instruction: Instruction, address: Address, target: Target) -> None:
        self.attrs, self.address, self.target = instruction.attrs, address, target
        is_gradient = instruction.op == "attention_grad"
        q, k, v, *rest = instruction.inputs
        if is_gradient:
            y, self.log_totals, dy, *rest = rest
            self.heads = [q, k, v, y, dy, *instruction.outputs[:3]]
            self.reserve = rest.pop() if rest and rest[-1].dtype == "int32" else None
        else:
            y, self.log_totals, *reserve = instruction.outputs
            self.heads, self.reserve = [q, k, v, y], next(iter(reserve), None)
        self.bias = rest.pop(0) if self.attrs.get("has_bias") else None
        self.bias_gradient = instruction.outputs[3] if self.attrs.get("of_bias") else None
        self.masks = [x for x in rest if x.dtype == "bool"]
        self.random = rest[len(self.masks) :]
        (self.batch, self.queries, self.query_heads, _), (_, self.keys, self.key_heads, _) = q.shape, k.shape
        self.mask_stack = [max((x.shape[axis] for x in self.masks), default=0) for axis in (0, 1)]
        self.tilings = tilings(_problem(q, k, v, target.capability), is_gradient) or []
        self.summed_batches = self._summed_batches()
        *self.scratch_offsets, self.scratch_bytes = accumulate(map(aligned, self._scratch_sizes()), initial=0)

    def launches(self, tiling: Tiling) -> Iterator[KernelLaunch]:
        name = tiling.role.kernel
        if self.masks:
            yield self.launch("attention_survey", tiling, self._surveyed_tiles(tiling), range(self.batch))
        if tiling.role.owns_keys:
            blocks = self.batch * self.key_heads * blocks_for(self.keys, tiling.rows)
            yield self.launch(name, tiling, blocks, range(self.batch), tiling.shared_bytes)
            return
        for start in range(0, self.batch, self.summed_batches):
            rows = range(self.batch)[start : start + self.summed_batches]
            yield self.launch(name, tiling, len(rows) * self._query_blocks(tiling), rows, tiling.shared_bytes)

    def launch(self, name: str, tiling: Tiling, blocks: int, rows: range, shared_bytes: int = 0) -> KernelLaunch:
        how = (blocks, 1), (32 * tiling.warps, 1), self._args(rows), self.scratch_bytes
        return KernelLaunch(self._source(tiling), name, *how, shared_bytes=shared_bytes)

    def _query_blocks(self, tiling: Tiling) -> int:
        return self.query_heads * blocks_for(self.queries, tiling.rows)

    def _surveyed_tiles(self, tiling: Tiling) -> int:
        rows, columns = (self.keys, self.queries) if tiling.role.owns_keys else (self.queries, self.keys)
        return math.prod(self.mask_stack) * blocks_for(rows, tiling.rows) * blocks_for(columns, tiling.step)

    def _summed_batches(self) -> int:
        """How many rows of the batch run at once. If all add to one large gradient, just enough to fill the card."""
        if self.bias_gradient and self.bias_gradient.shape[0] == 1 and self.bias_gradient.shape[2] > 1:
            return min(self.batch, blocks_for(2 * BUSY_BLOCKS, self._query_blocks(self.tilings[0])))
        return self.batch

    def _scratch_sizes(self) -> list[int]:
        """Of the survey, the queries' statistics, and the sums for the bias's gradient."""
        queries, keys = 16 * blocks_for(self.queries, 16), 64 * blocks_for(self.keys, 64)
        statistics = (3 if self.bias else 2) * self.batch * self.query_heads * queries
        bias = self.bias_gradient and keys * (queries if self.bias_gradient.shape[2] > 1 else 1)
        floats = statistics * (len(self.tilings) > 1), (bias or 0) * self.summed_batches * self.query_heads
        return [max(map(self._surveyed_tiles, self.tilings)), *(4 * count for count in floats)]

    def _args(self, rows: range) -> bytes:
        heads = [field for x in self.heads for field in (self.address(x), x.strides[0], x.strides[1], x.strides[2])]
        pointers = [self.address(x) if x else 0 for x in (self.log_totals, self.reserve)]
        pointers += list(map(self.address, self.random)) or [0, 0]
        group = self.query_heads // self.key_heads
        sizes = rows.start, len(rows), self.query_heads, group, self.queries, self.keys, *self.mask_stack
        head_bytes = max(x.nbytes // (x.shape[0] * x.shape[2]) for x in self.heads)
        rate = self.attrs.get("dropout", 0)
        gain = 1 / np.float32(1 - rate) if rate < 1 else 0
        dropped_draws = max(1, math.ceil(float(np.float32(rate)) * 2**_DRAW_BITS))
        return b"".join(
            [
                pack(*heads, *[0] * (32 - len(heads)), *pointers, *sizes, blocks_for(_CACHE_BYTES, 2 * head_bytes)),
                struct.pack("<f4xf4xf4x", self.attrs["scale"], self.attrs.get("soft_cap") or 0, gain),
                pack((dropped_draws << 32 - _DRAW_BITS) - 1, *self.scratch_offsets),
                *map(self._pairs, (self.bias_gradient, self.bias, *self.masks)),
                b"" if self.masks else self._pairs(None),  # C++ has no empty arrays
            ]
        )

    def _pairs(self, x: Buffer | None) -> bytes:
        if x is None:
            return pack(0, 0, 0, 0, 0)
        return pack(self.address(x), *(stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)))

    def _source(self, tiling: Tiling) -> str:
        (q, _, v), role, has_soft_cap = self.heads[:3], tiling.role, self.attrs.get("soft_cap") is not None
        sums_over_queries = self.bias_gradient and self.bias_gradient.shape[2] == 1
        flags = {
            "USES_WGMMA": tiling.uses_wgmma,
            "KEEPS_OWN": tiling.keeps_own,
            "IS_HALF": q.itemsize == 2,
            "IS_STRICT": q.itemsize == 4 and not self.target.tf32,
            "IS_ALIGNED": _are_aligned(self.heads),
            "OWNS_KEYS": role.owns_keys,
            "MAKES_DK": role in (Role.KEY_AND_VALUE_GRAD, Role.KEY_GRAD),
            "MAKES_DV": role in (Role.KEY_AND_VALUE_GRAD, Role.VALUE_GRAD),
            "CAUSAL": self.attrs["causal"],
            "BLIND_LOOKS_EVERYWHERE": self.masks and self.attrs["blind_looks_everywhere"],
            "HAS_BIAS": self.bias,
            "SUMS_BIAS_GRADIENT": self.bias_gradient and role.owns_keys == sums_over_queries,
            "HAS_SOFT_CAP": has_soft_cap,
            "SCALES_FIRST": self.bias or has_soft_cap or self.attrs["scale"] <= 0,
            "HAS_DROPOUT": self.random,
            "USES_RESERVE": self.reserve and min(tiling.rows, tiling.step) >= 32,
        }
        return source_of(
            "elementwise.cuh",
            "mma.cuh",
            *["wgmma.cuh"] * tiling.uses_wgmma,
            "tiles.cuh",
            "attention.cuh",
            *["attention_grad.cuh"] * (role is not Role.RESULT),
            f"{role.kernel}.cu",
            T=q.dtype,
            Bias=self.bias.dtype if self.bias else "float32",
            KEY_SIZE=q.shape[3],
            VALUE_SIZE=v.shape[3],
            WIDTH=tiling.width,
            WARPS=tiling.warps,
            STEP=tiling.step,
            RESIDENT_BLOCKS=tiling.resident_blocks,
            STAGES=tiling.stages,
            MASKS=len(self.masks),
            RESERVE_PADDING=RESERVE_PADDING,
            **{name: int(bool(value)) for name, value in flags.items()},
        )


def _are_aligned(buffers: Sequence[Buffer]) -> bool:
    """Whether every head's row is made of whole, aligned chunks of 16 bytes."""
    counts = [(x.offset, *(n * x.itemsize for n in (x.shape[3], *x.strides[:3]))) for x in buffers]
    return all(count % 16 == 0 for row in counts for count in row)
