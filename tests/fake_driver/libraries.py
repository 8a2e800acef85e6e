"""cuBLASLt and cuDNN."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mirrored.compiler.program import Slot
from tests.fake_driver.kernels import Work, spans_of


class Candidate(NamedTuple):
    scratch_bytes: int = 4096
    error: Exception | None = None  # which running it raises
    is_wrong: bool = False  # which a check of its results then finds


class Library:
    """Its kernels belong to the context that was current when they were made."""

    def __init__(self, driver, name, release):
        self.driver, self.NAME, self.release = driver, name, release
        self.offers = lambda context, instruction: [Candidate()]
        self.ran = []  # the card and the candidate's number, for each call

    def version(self):
        return self.release

    def candidates(self, context, instruction, tf32):
        from mirrored.backends.cuda.tuning import Candidates, LibraryKernel

        handle, offered = self.driver.make("CUmodule"), self.offers(context, instruction)

        def run(number, addresses, stream, scratch):
            self.driver.check_own(handle)
            if offered[number].error:
                raise offered[number].error
            self.driver.kernels.is_wrong = offered[number].is_wrong
            self.ran.append((self.driver.current.card, number))
            if self.driver.machine.watches:
                self._launch(instruction, addresses, stream, (scratch, offered[number].scratch_bytes, True))

        return Candidates(len(offered), lambda n: LibraryKernel(partial(run, n), offered[n].scratch_bytes))

    def _launch(self, instruction, addresses, stream, scratch):
        # A kernel serves every call of its shapes, so operands that were one buffer in the first call may be two now.
        apart = tuple(x._replace(slot=Slot("operand", n)) for n, x in enumerate(instruction.inputs))
        instruction = replace(instruction, inputs=apart)
        at = dict(zip((*instruction.inputs, *instruction.outputs), addresses, strict=True))
        compute = self.driver.kernels.computation([instruction], at)
        self.driver.launch(stream, Work(instruction.op, [*spans_of(instruction, at.get), scratch], compute))
        self.driver.machine.library_calls[instruction.op] += 1
