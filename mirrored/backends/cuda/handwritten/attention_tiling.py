"""The sizes of the attention kernels' tiles, which follow from the heads' size and from the card."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from mirrored.backends.cuda.launches import PROCESSOR_REGISTERS, THREAD_REGISTERS, blocks_for, most_shared_bytes
from mirrored.graph import dtypes

LARGEST_HEAD = 256
_SHORT = 32  # sequences up to this length would leave most of a full tile empty
_MOST_RESIDENT_BLOCKS = 4
_ALIGNMENT_BYTES = 1024
_SMALL_STAGE_BYTES = 1280  # beside a stage's tiles: its statistics and dropout's bits


class Role(Enum):
    """What a kernel computes."""

    RESULT = auto()
    QUERY_GRAD = auto()
    KEY_AND_VALUE_GRAD = auto()
    KEY_GRAD = auto()
    VALUE_GRAD = auto()

    @property
    def owns_keys(self) -> bool:
        return self not in (Role.RESULT, Role.QUERY_GRAD)

    @property
    def kernel(self) -> str:
        return {Role.RESULT: "attention", Role.QUERY_GRAD: "attention_query_grad"}.get(self, "attention_key_grad")


class Problem(NamedTuple):
    """What the choice of tiles depends on."""

    dtype: str
    head_size: int  # of the keys or the values, whichever is larger
    length: int  # likewise, of the queries or the keys
    capability: tuple[int, int]


class Tiling(NamedTuple):
    """One kernel's tile: 16 rows for each of its `warps`, by `step` columns. The kernel's macros follow from it."""

    problem: Problem
    role: Role
    warps: int
    step: int

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def fills_words(self) -> bool:
        """Whether a tile's dropout bits fill whole words of the buffer that saves them."""
        return min(self.rows, self.step) >= 32

    @property
    def uses_wgmma(self) -> bool:
        return self.problem.capability == (9, 0) and self._itemsize == 2 and self.warps == 4 and self.step >= 32

    @property
    def width(self) -> int:
        unit = 32 if self.uses_wgmma else 16
        return blocks_for(self.problem.head_size, unit) * unit

    @property
    def keeps_own(self) -> bool:
        """Whether a block keeps its queries in registers."""
        return self.role is Role.RESULT and not self.uses_wgmma and self.width * self._itemsize <= 256

    @property
    def stages(self) -> int:
        """The depth of the load pipeline. A third stage hides more latency, where it does not cost occupancy."""
        return 3 if self.uses_wgmma and self.role is not Role.RESULT and self.width <= 64 else 2

    @property
    def shared_bytes(self) -> int:
        row_bytes = 128 * blocks_for(self.width * self._itemsize, 128)
        stage_bytes = 2 * self.step * row_bytes + _SMALL_STAGE_BYTES
        return _ALIGNMENT_BYTES + self._own_tiles * self.rows * row_bytes + self.stages * stage_bytes

    @property
    def resident_blocks(self) -> int:
        """How many blocks fit on one multiprocessor, which bounds the registers. It is 0 if none fits."""
        if self._registers > THREAD_REGISTERS:
            return 0
        by_memory = most_shared_bytes(self.problem.capability) // self.shared_bytes
        return min(_MOST_RESIDENT_BLOCKS, by_memory, PROCESSOR_REGISTERS // (self._registers * 32 * self.warps))

    @property
    def _registers(self) -> int:
        """About how many registers a thread needs."""
        sums = self.width // 2 * (1 + (self.role is Role.KEY_AND_VALUE_GRAD))
        own = self.keeps_own * self.width * self._itemsize // 8
        addresses_and_operands = 40 if self.uses_wgmma else 56
        return sums + self._own_tiles * self.step // 2 + own + addresses_and_operands

    @property
    def _own_tiles(self) -> int:
        return 1 if self.role is Role.RESULT else 2

    @property
    def _itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.problem.dtype]


def tilings(problem: Problem, is_gradient: bool) -> list[Tiling] | None:
    """A tiling for each kernel, in the order of their launches, or None if the card cannot run them."""
    oldest = (7, 5) if problem.dtype == "float16" else (8, 0)
    if problem.capability < oldest or problem.dtype == "float64" or problem.head_size > LARGEST_HEAD:
        return None
    of_keys = [Role.KEY_AND_VALUE_GRAD] if problem.head_size <= 128 else [Role.KEY_GRAD, Role.VALUE_GRAD]
    found = [_tiling(problem, role) for role in ([Role.QUERY_GRAD, *of_keys] if is_gradient else [Role.RESULT])]
    return [tiling for tiling in found if tiling] if all(found) else None


@lru_cache(64)
def _tiling(problem: Problem, role: Role) -> Tiling | None:
    """The largest tile that fits. Unless sequences are short, the forward kernel's must have `fills_words`."""
    sizes = [(2, 32), (2, 16), (1, 16)]
    if problem.length > _SHORT:
        sizes = [(4, 64), (4, 32), (2, 32)] + [(4, 16), (2, 16), (1, 16)] * (role is not Role.RESULT)
    fitting = [tiling for warps, step in sizes if (tiling := Tiling(problem, role, warps, step)).resident_blocks]
    # Without wgmma, a processor needs eight warps to stay busy while some wait.
    busy = [each for each in fitting if each.uses_wgmma or (each.step >= 32 and each.warps * each.resident_blocks >= 8)]
    return next(iter(busy + fitting), None)
