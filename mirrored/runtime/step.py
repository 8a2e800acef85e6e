"""A program, bound to memory and ready to run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.backends.base import Block, Blocks, Workspace
from mirrored.compiler.program import ARENA, HOST, Buffer, Program, Slot
from mirrored.config import Settings
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor
from mirrored.runtime.all_gather import AllGather
from mirrored.runtime.storage import Lease, Mirror, StateAccess, Storage, exclusive, lend_all

_OWN_SLOTS = ("input", "output", "constant")


class Step:
    """A loaded program. Fill its inputs, `run` it, and read its results before anything else in the workspace runs."""

    fingerprint = ""  # workers compare this to check that they have the same step

    def __init__(
        self,
        program: Program,
        state: Sequence[Storage],
        returned: Any,
        workspace: Workspace,
        settings: Settings,
        all_gather: AllGather | None = None,
        outputs: Blocks | None = None,
    ) -> None:
        """`outputs` are another step's blocks, if this one is to leave its results in the same place."""
        self.program, self.state = program, state
        self.returned = returned  # the function's result, with a bare shape and dtype for each tensor
        self.outputs: list[Tensor] = [leaf for leaf in tree.flatten(returned) if isinstance(leaf, Tensor)]
        self.backend = workspace.backend
        self.blocks: dict[tuple[int, Slot], Block] = {}
        self._lease = Lease()
        self._settings, self._all_gather = settings, all_gather
        self._bind_own_memory(workspace)
        self.blocks.update({key: block for key, block in (outputs or {}).items() if key[1].kind == "output"})
        self._workspace: Workspace | None = None
        Step.load(self, workspace)

    @property
    def is_loaded(self) -> bool:
        return self._workspace is not None

    @property
    def own_bytes(self) -> int:
        """The bytes that its results and constants take on the first replica."""
        return sum(b.nbytes for (r, slot), b in self.blocks.items() if r == 0 and slot.kind in ("output", "constant"))

    @property
    def mirrors(self) -> list[Mirror]:
        return [mirror for _, mirror, _ in self._loans]

    def load(self, workspace: Workspace) -> None:
        """Bind the program to its variables and to the workspace's arena."""
        self._loans = self._bind_state(self.state, self._all_gather)
        for replica, nbytes in enumerate(self.program.arena_bytes):
            self.blocks[replica, ARENA] = workspace.reserve(replica, ARENA, nbytes)
            if staged := self.program.host_bytes[replica]:
                self.blocks[replica, HOST] = workspace.reserve(replica, HOST, staged)
        self._run: Callable[[], None] = self.backend.load(self.program, self.blocks, workspace, self._settings)
        self._workspace, self.has_run = workspace, False

    def reload(self) -> None:
        """Load the step again, so that it is as it was before its first run."""
        self.backend.synchronize()
        Step.load(self, self._workspace or Workspace(self.backend))

    def unload(self) -> None:
        """Release the arena and the variables' memory, even if the step is still referenced. `run` loads it again."""
        self._lease.revoke()
        self.blocks = {key: block for key, block in self.blocks.items() if key[1].kind in _OWN_SLOTS}
        self._loans, self._workspace, self.has_run = [], None, False
        self._run = _not_loaded

    def _bind_state(
        self, state: Sequence[Storage], all_gather: AllGather | None
    ) -> list[tuple[Storage, Mirror, StateAccess]]:
        reads = _dtypes_by_variable(x for instruction in self.program.instructions for x in instruction.inputs)
        writes = _dtypes_by_variable(y for instruction in self.program.instructions for y in instruction.outputs)
        completed, loans = _dtypes_in(self.program.completed), []
        for number in sorted(reads.keys() | writes.keys()):
            mirror = state[number].mirror(
                self.backend, reads[number] + writes[number], self.program.sharded_state.get(number)
            )
            for dtype, blocks in mirror.blocks.items():
                for replica, block in enumerate(blocks):
                    self.blocks[replica, Slot("state", number, dtype)] = block
            layout = self.program.spread.get(number)
            access = StateAccess(reads[number], writes[number], layout, all_gather, completed[number])
            loans.append((state[number], mirror, access))
        return loans

    def _bind_own_memory(self, workspace: Workspace) -> None:
        for replica in range(len(self.program.shards)):
            for slot, buffers in self.program.bound.items():
                if slot.kind == "input":
                    self.blocks[replica, slot] = workspace.reserve(replica, slot, buffers[replica].nbytes)
                elif slot.kind == "output":  # its own, so that logs outlast a callback that runs the model
                    self.blocks[replica, slot] = self.backend.allocate_for_program(replica, buffers[replica].nbytes)
            for slot, value in self.program.constants.items():
                self.blocks[replica, slot] = self.backend.allocate_for_program(replica, value.nbytes)
                self.backend.write(replica, self.blocks[replica, slot], value)

    def divided_mirrors(self) -> dict[int, Mirror]:
        """The mirrors of the variables that the step leaves as shards or as partial sums, by their numbers."""
        shards = self.program.sharded_state
        return {n: self.state[n].mirror(self.backend, (), shards.get(n)) for n in (*shards, *self.program.spread)}

    @property
    def must_look_ahead(self) -> bool:
        """Whether the step has several programs, and must call `look_ahead` to know which is next."""
        return False

    def look_ahead(self) -> None:
        """Find out which program is next. A cluster's workers call this together, so that they run the same one."""

    def writes(self, storage: Storage) -> bool:
        return any(lent is storage and access.writes for lent, _, access in self._loans)

    @property
    def is_undisturbed(self) -> bool:
        """Whether it has run, and nothing else has used its variables since."""
        return self._lease.valid

    def input_block(self, replica: int, number: int) -> Block:
        return self.blocks[replica, Slot("input", number)]

    def write_inputs(self, arrays: Sequence[Array]) -> None:
        alone = len(self.program.shards) == 1
        for replica, rows in enumerate(self.program.shards):
            for number, array in enumerate(arrays):
                own = array if alone else array[rows.start : rows.stop]
                self.backend.write(replica, self.input_block(replica, number), own)

    def run(self) -> None:
        """Start the step. It may still be running when this returns."""
        if self._workspace is None:
            self.reload()
        with self._lease.lock:
            if is_leased := self._lease.valid:
                self._run()
        if not is_leased:
            with exclusive(storage for storage, _, _ in self._loans):
                lend_all(self._lease, self._loans)
                self._lease.valid = True
                self._run()
        self.has_run = True

    def download(self, outs: Sequence[Array]) -> None:
        """Copy the results into dense arrays, which are filled by the back end's next `synchronize`."""
        for number, out in enumerate(outs):
            slot = Slot("output", number)
            if slot in self.program.split_outputs:
                for replica, rows in enumerate(self.program.shards):
                    self.backend.download(replica, self.blocks[replica, slot], out[rows.start : rows.stop])
            else:
                self.backend.download(0, self.blocks[0, slot], out)

    def results(self) -> Any:
        """What the function returned, with arrays for its tensors. This waits for the device."""
        arrays = [np.empty(output.shape, dtypes.to_numpy(output.dtype)) for output in self.outputs]
        self.download(arrays)
        self.backend.synchronize()
        return self.pack(arrays)

    def pack(self, arrays: Sequence[Any]) -> Any:
        """The structure that the function returned, with these arrays in place of its tensors."""
        remaining = iter(arrays)
        return tree.map_structure(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, self.returned)


def _dtypes_by_variable(buffers: Iterable[Buffer]) -> dict[int, tuple[str, ...]]:
    """The dtypes in which these buffers hold elements of each variable."""
    return _dtypes_in(dict.fromkeys(x.slot for x in buffers if x.slot.kind == "state" and 0 not in x.shape))


def _dtypes_in(slots: Iterable[Slot]) -> dict[int, tuple[str, ...]]:
    found: dict[int, tuple[str, ...]] = defaultdict(tuple)
    for slot in slots:
        found[slot.number] += (slot.dtype,)
    return found


def _not_loaded() -> None:
    raise RuntimeError("A step was unloaded while another thread was starting it.")
