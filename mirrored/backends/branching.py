"""Running a program that has `while` loops or branches: the host starts one basic block after another."""

from collections.abc import Callable, Iterator

from mirrored.backends import spans
from mirrored.backends.base import Backend, Blocks, Workspace
from mirrored.compiler.program import SELECTOR, Program


class BranchingProgram:
    """`load(part, blocks)` gives the function that runs one basic block."""

    def __init__(
        self,
        program: Program,
        blocks: Blocks,
        workspace: Workspace,
        load: Callable[[Program, Blocks], Callable[[], None]],
    ) -> None:
        self._program, self._backend = program, workspace.backend
        self._selector = workspace.reserve(SELECTOR.replica, SELECTOR.slot, SELECTOR.nbytes)
        blocks = {**blocks, (SELECTOR.replica, SELECTOR.slot): self._selector}
        self._runs = {n: load(program.part(b), blocks) for n, b in enumerate(program.basic_blocks) if b.positions}

    def run(self) -> None:
        """This waits for the devices at each choice."""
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
            number = successors[_selected(self._backend, self._selector) if len(successors) > 1 else 0]

    def _run_timed(self) -> Iterator[spans.Span]:
        now = 0.0
        for number in self._path():
            own: list[spans.Run] = []
            with spans.recording(own):
                self._runs[number]()
            positions = self._program.basic_blocks[number].positions
            for span in own[0].spans:
                yield spans.Span(tuple(positions[at] for at in span.positions), now + span.start, now + span.end)
            now += max((span.end for span in own[0].spans), default=0.0)


def _selected(backend: Backend, selector: object) -> int:
    return int(backend.read(SELECTOR.replica, selector, SELECTOR.shape, SELECTOR.dtype))
