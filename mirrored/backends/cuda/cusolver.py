"""Factorizations through CuPy's cuSOLVER. Those refuse capture, so they run between two graphs of a step."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored.backends.base import Blocks
from mirrored.backends.cuda import device_api, driver
from mirrored.compiler.program import Buffer, Instruction
from mirrored.graph.host import HOST_CALL

# The matrix sizes for which NumPy is far quicker, because CuPy would solve such small ones one at a time.
_LEFT_TO_NUMPY = {"qr": range(65), "lu_factor": range(65), "svd": range(33, 65)}


def can_solve(instruction: Instruction) -> bool:
    if instruction.primitive is not HOST_CALL or not all(buffer.size for buffer in instruction.inputs):
        return False
    is_small = max(instruction.inputs[0].shape[-2:]) in _LEFT_TO_NUMPY.get(instruction.attrs["call"].name, ())
    return not is_small and device_api.cupy_module() is not None


class Solver:
    """Runs one factorization with CuPy, on buffers that are on the card of `queue`."""

    def __init__(self, instruction: Instruction, blocks: Blocks, queue: driver.Stream) -> None:
        self._cupy, self._queue = device_api.cupy_module(), queue
        self._name, self._options = instruction.attrs["call"].name, dict(instruction.attrs["options"])

        def array(buffer: Buffer) -> Any:
            return device_api.view(blocks[buffer.replica, buffer.slot], buffer.shape, np.dtype(buffer.dtype))

        self._operands, self._results = list(map(array, instruction.inputs)), list(map(array, instruction.outputs))
        self._pool = self._cupy.cuda.MemoryPool()  # not CuPy's own, so that its memory goes with the step
        queue.context.release_with(self, type(self._pool).free_all_blocks, self._pool)

    def __call__(self) -> bool:
        """Run it, or return False to leave it to NumPy, whose rules define the result for a bad matrix."""
        cupy, device = self._cupy, self._queue.context.device.whole
        self._queue.synchronize()
        with driver.exclusive, device_api.activated(device), cupy.cuda.using_allocator(self._pool.malloc):
            try:
                if not all(cupy.isfinite(x).all() for x in self._operands):
                    return False
                for target, result in zip(self._results, self._computed(), strict=True):
                    target[...] = result
            except (np.linalg.LinAlgError, MemoryError):
                return False
            finally:
                driver.stream_of(device).synchronize()
        return True

    def _computed(self) -> Sequence[Any]:
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            if self._name == "lu_factor":
                return self._lu(*self._operands)
            results = getattr(self._cupy.linalg, self._name)(*self._operands, **self._options)
        return results if isinstance(results, tuple) else [results]

    def _lu(self, stack: Any) -> Sequence[Any]:
        factor = importlib.import_module("cupyx.scipy.linalg").lu_factor
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a singular matrix has one too
            pairs = [factor(matrix, check_finite=False) for matrix in stack.reshape(-1, *stack.shape[-2:])]
        columns = zip(zip(*pairs, strict=True), self._results, strict=True)
        return [self._cupy.stack(parts).reshape(result.shape) for parts, result in columns]
