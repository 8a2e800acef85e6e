"""Keeping each further shape cheap for a function whose batches vary in shape, as text and audio do."""

from mirrored.backends.base import Workspace
from mirrored.compiler.program import ARENA, Program
from mirrored.devices.memory import budget_of

_USUAL_SHAPES = 3  # a full batch, a short last one, and one to spare
_CLASS_WIDTH = 1.25
_SHARE_OF_ROOM = 1 / 4  # the share of free memory that an arena may reserve ahead of need


class SizeClasses:
    """Decides when to time library kernels: for the first few shapes, then once for each class of size."""

    def __init__(self) -> None:
        self._shapes = 0
        self._sizes: list[int] = []  # of the shapes whose kernels were timed
        self.may_time = True  # whether to do that for the latest shape

    @property
    def are_varied(self) -> bool:
        return self._shapes > _USUAL_SHAPES

    def add(self, size: int) -> None:
        """Count a new shape, whose batch has `size` elements."""
        self._shapes += 1
        is_near = any(max(size, known) <= _CLASS_WIDTH * min(size, known) for known in self._sizes)
        self.may_time = not (self.are_varied and is_near)
        if self.may_time:
            self._sizes.append(size)


def reserve_ahead(workspace: Workspace, program: Program) -> None:
    """Double an arena that is too small, if there is plenty of room. Steps on outgrown ones get loaded again."""
    devices = workspace.backend.devices
    for replica, needed in enumerate(program.arena_bytes):
        held = workspace.reserve(replica, ARENA, 0).nbytes
        if held < needed and 2 * held * len(devices) <= _SHARE_OF_ROOM * budget_of(devices[replica].whole).room():
            workspace.reserve(replica, ARENA, max(needed, 2 * held))
