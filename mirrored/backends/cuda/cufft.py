"""Fourier transforms through cuFFT, which CuPy's wheel brings. Unlike CuPy's own calls, these can be captured."""

import math
from collections.abc import Hashable
from functools import partial
from weakref import WeakValueDictionary

from nvmath.bindings import cufft as api

from mirrored.backends.cuda import driver
from mirrored.backends.cuda.launches import Address
from mirrored.backends.cuda.planning import LibraryCall
from mirrored.compiler.program import Instruction

api.get_version()  # raises if the library is not there

_KINDS = {"float32": (api.Type.C2C, api.exec_c2c), "float64": (api.Type.Z2Z, api.exec_z2z)}


class _Plan:
    """A cuFFT plan for `rows` complex transforms of one `length`. It uses the stream's scratch memory."""

    def __init__(self, context: driver.Context, rows: int, length: int, dtype: str) -> None:
        kind, self._execute = _KINDS[dtype]
        with driver.exclusive, context:
            self._handle = api.create()
            context.release_with(self, api.destroy, self._handle)
            api.set_auto_allocation(self._handle, 0)
            layout = [length], 1, length
            try:
                self.scratch_bytes = api.make_plan_many64(self._handle, 1, [length], *layout, *layout, kind, rows)
            except api.cuFFTError as error:
                if error.status != api.Result.ALLOC_FAILED:
                    raise
                raise MemoryError(f"cuFFT has no room on {context.device.name} to plan a length of {length}.") from None

    def run(self, source: int, target: int, sign: int, stream: int, scratch: int) -> None:
        with driver.exclusive:  # programs share a plan
            api.set_stream(self._handle, stream)
            api.set_work_area(self._handle, scratch)
            self._execute(self._handle, source, target, sign)


_plans: WeakValueDictionary[Hashable, _Plan] = WeakValueDictionary()


def transform(instruction: Instruction, address: Address, context: driver.Context) -> LibraryCall:
    *stack, length, _ = instruction.inputs[0].shape
    problem = context, math.prod(stack), length, instruction.inputs[0].dtype
    plan = _plans.get(problem) or _plans.setdefault(problem, _Plan(*problem))
    source, target = map(address, (*instruction.inputs, *instruction.outputs))
    return LibraryCall(partial(plan.run, source, target, instruction.attrs["sign"]), plan.scratch_bytes)
