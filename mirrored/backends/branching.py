"""Running a program with `while` loops, branches or calls to NumPy: the host starts each basic block in turn."""

from collections.abc import Callable, Iterator
from functools import partial

from mirrored.backends import spans
from mirrored.backends.base import Backend, Block, Blocks, Workspace
from mirrored.compiler.program import SELECTOR, Buffer, Instruction, Program
from mirrored.graph.tensor import Array


class BranchingProgram:
    """Runs a program's basic blocks from the host. `load(part, blocks)` gives the function that runs one."""

    def __init__(
        self,
        program: Program,
        blocks: Blocks,
        workspace: Workspace,
        load: Callable[[Program, Blocks], Callable[[], None]],
    ) -> None:
        self._program, self._backend = program, workspace.backend
        on_host = [instruction for instruction in program.instructions if instruction.primitive.runs_on_host]
        passed = (
            SELECTOR,
            *(buffer for instruction in on_host for buffer in (*instruction.inputs, *instruction.outputs)),
        )
        self._blocks = {(b.replica, b.slot): workspace.reserve(b.replica, b.slot, max(b.nbytes, 1)) for b in passed}
        self._runs: dict[int, Callable[[], None]] = {}
        for number, block in enumerate(program.basic_blocks):
            part = program.part(block)
            if part.instructions and part.instructions[0].primitive.runs_on_host:
                call = part.instructions[0]
                solver = self._backend.solver(call, self._blocks)
                self._runs[number] = partial(_run_on_host, call, solver, self._backend, self._blocks)
            elif part.instructions:
                self._runs[number] = load(part, {**blocks, **self._blocks})

    @property
    def selector(self) -> Block:
        """The memory in which a basic block stores which of its successors is next."""
        return self._blocks[SELECTOR.replica, SELECTOR.slot]

    def run(self) -> None:
        """Run the program. This waits for the devices at each branch."""
        if (runs := spans.recorder.get()) is None:
            for number in self._path():
                self._runs[number]()
        else:
            runs.append(spans.Run(self._program, self._backend.devices, list(self._run_timed())))

    def _path(self) -> Iterator[int]:
        """The numbers of the blocks to run. Each must be started before the next is asked for."""
        number = 0
        while True:
            if number in self._runs:
                yield number
            successors = self._program.basic_blocks[number].successors
            if not successors:
                return
            number = successors[int(_read(SELECTOR, self._backend, self._blocks)) if len(successors) > 1 else 0]

    def _run_timed(self) -> Iterator[spans.Span]:
        now = 0.0
        for number in self._path():
            own: list[spans.Run] = []
            with spans.recording(own):
                self._runs[number]()
            positions = self._program.basic_blocks[number].positions
            timed = own[0].spans if own else []  # the host's own work is not timed
            for span in timed:
                yield spans.Span(tuple(positions[at] for at in span.positions), now + span.start, now + span.end)
            now += max((span.end for span in timed), default=0.0)


def _run_on_host(instruction: Instruction, solver: Callable[[], bool] | None, backend: Backend, blocks: Blocks) -> None:
    if solver and solver():
        return
    operands = [_read(buffer, backend, blocks) for buffer in instruction.inputs]
    slots = {buffer.slot: buffer.dtype for buffer in instruction.outputs}
    results = dict(
        zip(slots, instruction.primitive.run(operands, list(slots.values()), instruction.attrs), strict=True)
    )
    for buffer in instruction.outputs:
        backend.write(buffer.replica, blocks[buffer.replica, buffer.slot], results[buffer.slot])


def _read(buffer: Buffer, backend: Backend, blocks: Blocks) -> Array:
    return backend.read(buffer.replica, blocks[buffer.replica, buffer.slot], buffer.shape, buffer.dtype)
