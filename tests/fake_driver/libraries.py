"""cuBLASLt and cuDNN."""

from functools import partial

from tests.fake_driver.kernels import Work, spans_of


class Library:
    """Its kernels belong to the context that was current when they were made."""

    def __init__(self, driver, version):
        self.driver, self.number = driver, version

    def version(self):
        return self.number

    def candidates(self, context, instruction, tf32):
        from mirrored.backends.cuda.tuning import Candidates, LibraryKernel

        handle = self.driver.make("CUmodule")
        return Candidates(1, lambda number: LibraryKernel(partial(self._run, handle, instruction, 4096), 4096))

    def _run(self, handle, instruction, scratch_bytes, addresses, stream, scratch):
        self.driver.check_own(handle)
        at = dict(zip((*instruction.inputs, *instruction.outputs), addresses, strict=True))
        spans = [*spans_of(instruction, at.get), (scratch, scratch_bytes, True)]
        self.driver.launch(
            stream, Work(instruction.op, spans, partial(self.driver.kernels.evaluate, [instruction], at))
        )
        self.driver.machine.library_calls[instruction.op] += 1
