"""Matrix products through cuBLASLt.

It is column-major, so a row-major y = a b is given to it as y' = b' a'.
"""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as api

from mirrored.backends.cuda.driver import Context
from mirrored.backends.cuda.tuning import Candidates, LibraryKernel, UnsupportedError
from mirrored.compiler.program import Buffer, Instruction

NAME = "cuBLAS"
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77  # cublasComputeType_t
_SCRATCH_BYTES = 32 << 20
_ALGORITHMS = 8
_REFUSALS = (8, 15)  # CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED


def version() -> int:
    return api.get_version()


@cache
def _handle(context: Context) -> int:
    return api.create()


def candidates(context: Context, instruction: Instruction, tf32: bool) -> Candidates:
    """The deterministic kernels that cuBLASLt's heuristics offer for a matmul."""
    problem = _Problem(context, instruction, tf32)
    try:
        found = problem.algorithms()
    except api.cuBLASLtError as error:
        if error.status not in _REFUSALS:
            raise
        raise UnsupportedError(str(error)) from None

    def build(index: int) -> LibraryKernel:
        scratch_bytes = int(found[index]["workspace_size"])
        return LibraryKernel(partial(problem.run, found[index:].ctypes, scratch_bytes), scratch_bytes)

    return Candidates(len(found), build)


def _set(setter: Callable[..., None], target: int, attribute: Any, value: Any) -> None:
    """Set a descriptor's attribute to a `ctypes` number."""
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class _Problem:
    """The cuBLASLt descriptors of one matmul."""

    def __init__(self, context: Context, instruction: Instruction, tf32: bool) -> None:
        (a, b, *bias), (y,) = instruction.inputs, instruction.outputs
        self.handle = _handle(context)
        scalar = "float64" if a.dtype == "float64" else "float32"
        compute = {"float64": _COMPUTE_64F, "float32": _COMPUTE_TF32 if tf32 else _COMPUTE_32F}
        self.alpha, self.beta = map(ctypes.c_double if scalar == "float64" else ctypes.c_float, (1, 0))
        self.operation = self.owned(
            api.matmul_desc_create(compute.get(a.dtype, _COMPUTE_32F), _TYPES[scalar]), api.matmul_desc_destroy
        )
        self.layouts = [self.layout(buffer) for buffer in (b, a, y)]
        flip_a, flip_b = instruction.attrs["flip"]
        self.describe(api.MatmulDescAttribute.TRANSA, flip_b)
        self.describe(api.MatmulDescAttribute.TRANSB, flip_a)
        epilogue = api.Epilogue.RELU * instruction.attrs.get("relu", False) | api.Epilogue.BIAS * len(bias)
        self.describe(api.MatmulDescAttribute.EPILOGUE, epilogue or api.Epilogue.DEFAULT)

    def owned(self, handle: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, handle).atexit = False
        return handle

    def describe(self, attribute: Any, value: int, c_type: Callable[[int], Any] = ctypes.c_int32) -> None:
        _set(api.matmul_desc_set_attribute, self.operation, attribute, c_type(value))

    def layout(self, buffer: Buffer) -> int:
        *stack, rows, columns = buffer.shape
        layout = self.owned(
            api.matrix_layout_create(_TYPES[buffer.dtype], columns, rows, columns), api.matrix_layout_destroy
        )
        if stack:
            setter, attributes = api.matrix_layout_set_attribute, api.MatrixLayoutAttribute
            _set(setter, layout, attributes.BATCH_COUNT, ctypes.c_int32(math.prod(stack)))
            _set(setter, layout, attributes.STRIDED_BATCH_OFFSET, ctypes.c_int64(rows * columns))
        return layout

    def algorithms(self) -> Any:
        preference = self.owned(api.matmul_preference_create(), api.matmul_preference_destroy)
        setter, attributes = api.matmul_preference_set_attribute, api.MatmulPreferenceAttribute
        _set(setter, preference, attributes.MAX_WORKSPACE_BYTES, ctypes.c_uint64(_SCRATCH_BYTES))
        # Other ways to split the sum use atomics, or round the parts to half precision.
        _set(setter, preference, attributes.REDUCTION_SCHEME_MASK, ctypes.c_uint32(api.ReductionScheme.COMPUTE_TYPE))
        found, count = np.zeros(_ALGORITHMS, api.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        layouts = (*self.layouts, self.layouts[-1])
        api.matmul_algo_get_heuristic(
            self.handle, self.operation, *layouts, preference, len(found), found.ctypes.data, count.ctypes.data
        )
        return found[: count[0]]

    def run(self, algorithm: Any, scratch_bytes: int, addresses: Sequence[int], stream: int, scratch: int) -> None:
        """`algorithm` is the `ctypes` view of a heuristic's result, which keeps that alive."""
        a, b, *bias, y = addresses
        if bias:
            self.describe(api.MatmulDescAttribute.BIAS_POINTER, bias[0], ctypes.c_uint64)
        alpha, beta = ctypes.addressof(self.alpha), ctypes.addressof(self.beta)
        first, second, result = zip((b, a, y), self.layouts, strict=True)
        operands = (alpha, *first, *second, beta, *result, *result)
        api.matmul(self.handle, self.operation, *operands, algorithm.data, scratch, scratch_bytes, stream)
