"""Small linear systems by Gaussian elimination, unrolled, for devices that have no library for them."""

import numpy as np

from mirrored.graph.elementwise import apply, full, where
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import concatenate
from mirrored.graph.tensor import Tensor, constant

LARGEST = 64  # each row of a matrix adds a few kernels to the step


def solve(a: Tensor, b: Tensor) -> list[Tensor]:
    size = a.shape[-1]
    return [_reduced(concatenate([a, b], -1), size)[0][..., size:]]


def slogdet(a: Tensor) -> list[Tensor]:
    pivots = _reduced(a, a.shape[-1])[1]
    singular = reduce("sum", pivots == 0, -1) > 0  # the pivots after a zero are NaN
    sign, size = reduce("prod", apply("sign", pivots), -1), reduce("sum", apply("log", abs(pivots)), -1)
    return [where(singular, 0, sign), where(singular, -np.inf, size)]


def cholesky(a: Tensor) -> list[Tensor]:
    """The Cholesky factor. Each round takes one column, and subtracts its outer product from the rest of the matrix."""
    size, columns = a.shape[-1], []
    for k in range(size):
        column = a[..., k : k + 1] * apply("rsqrt", a[..., k : k + 1, k : k + 1])
        columns.append(where(_row_numbers(size) >= k, column, 0))
        a = a - column * column[..., None, :, 0]
    return [concatenate(columns, -1)]


def _row_numbers(size: int) -> Tensor:
    return constant(np.arange(size)[:, None], "int32")


def _reduced(matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination with partial pivoting. Returns the matrix, and the pivots, negated at row swaps."""
    rows, pivots = _row_numbers(size), [full((*matrix.shape[:-2], 0), 0, matrix.dtype)]
    for k in range(size):
        sizes = where(rows >= k, abs(matrix[..., k : k + 1]), -1)
        is_largest = sizes == reduce("max", sizes, -2, keepdims=True)
        best = reduce("min", where(is_largest, rows, size - 1), -2, keepdims=True)
        chosen = reduce("sum", where(rows == best, matrix, 0), -2, keepdims=True)
        matrix = where(rows == best, matrix[..., k : k + 1, :], matrix)
        pivot = chosen[..., k : k + 1]
        matrix = where(rows == k, chosen / pivot, matrix - matrix[..., k : k + 1] * (chosen / pivot))
        pivots.append(where(best == k, pivot, -pivot)[..., 0])
    return matrix, concatenate(pivots[1:] or pivots, -1)
