"""Linear algebra, on matrices or stacks of them. Each op is also in `mirrored.ops`.

On a GPU, `solve`, `inv`, `det`, `cholesky` and their relatives are part of the step's graph for matrices of up to 64
rows. For larger ones, and for the other factorizations, the step stops while the first card runs cuSOLVER, whose
vectors may have other signs than NumPy's. Small `qr`, `lu_factor` and some `svd` go to NumPy, which is quicker at them.
16-bit floats and integers give float32.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mirrored.graph import linalg
from mirrored.graph.custom import with_gradient
from mirrored.graph.elementwise import apply, broadcast, joint_shape, promote, where
from mirrored.graph.linalg import transposed
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import Axes, reduce, require
from mirrored.graph.shapes import axis_of
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import emit, emit_many
from mirrored.omitted import explain_omitted
from mirrored.ops import reductions
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, rounded_like, to_ints, to_tensor
from mirrored.ops.creation import eye, tril, triu
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import expand_dims, moveaxis

__all__ = [
    "cholesky", "cholesky_inverse", "det", "eigh", "inv", "lstsq", "lu_factor", "matrix_power", "matrix_rank", "norm",
    "pinv", "qr", "solve", "solve_triangular", "svd",
]  # fmt: skip


def _matrices(x: Any, square: bool = False) -> Tensor:
    x = to_tensor(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ValueError(f"Expected a {'square ' * square}matrix or a stack of them, but got shape {x.shape}.")
    return widen(x)


def _symmetrized(x: Any) -> Tensor:
    x = _matrices(x, square=True)
    return (x + transposed(x)) / 2


@operation
def solve(a: Any, b: Any) -> Tensor:
    """Solve `a @ x = b` for `x`. `b` holds vectors if it has one axis fewer than `a`, and matrices otherwise.

    A singular `a` gives values that are not finite.
    """
    a, b = promote(_matrices(a, square=True), widen(to_tensor(b)))
    return _solve(a, b[..., None])[..., 0] if b.ndim in (1, a.ndim - 1) else _solve(a, b)


def _solve(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"solve needs `b` to have a row for each row of `a`, but got shapes {a.shape} and {b.shape}.")
    stack = joint_shape("solve", [Tensor(x.shape[:-2], x.dtype) for x in (a, b)])
    return linalg.solve(broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:]))


@operation
def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    """`solve`, reading only the upper or the lower triangle of `a`."""
    return solve((tril if lower else triu)(_matrices(a, square=True)), b)


@operation
def inv(x: Any) -> Tensor:
    """The inverse. A singular matrix gives values that are not finite."""
    return linalg.inverse(_matrices(x, square=True))


@operation
def slogdet(x: Any) -> tuple[Tensor, Tensor]:
    """The sign of the determinant, and the logarithm of its absolute value."""
    sign, size = emit_many(linalg.SLOGDET, [_matrices(x, square=True)])
    return sign, size


@operation
def logdet(x: Any) -> Tensor:
    """The logarithm of the determinant's absolute value."""
    return slogdet(x)[1]


@operation
def det(x: Any) -> Tensor:
    """The determinant. That of a singular matrix has no finite gradient."""
    sign, size = slogdet(x)
    return sign * apply("exp", size)


@operation
def cholesky(x: Any, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ L.T` is `x`, or its transpose. `x` must be positive definite."""
    factor = emit(linalg.CHOLESKY, [_symmetrized(x)])
    require(apply("isfinite", factor), cast(0, "int32"), "cholesky needs a positive definite matrix.")
    return transposed(factor) if upper else factor


@operation
def cholesky_inverse(x: Any, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is `x`."""
    x = _matrices(x, square=True)
    undo = linalg.inverse(tril(transposed(x) if upper else x))
    return transposed(undo) @ undo


@operation
def eigh(x: Any) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a symmetric matrix in rising order, and its eigenvectors as columns."""
    values, vectors = emit_many(linalg.EIGH, [_symmetrized(x)])
    return values, vectors


@operation
def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """`Q` with orthonormal columns and an upper triangular `R`, whose product is `x`. "complete" makes `Q` square."""
    q, r = emit_many(linalg.QR, [_matrices(x)], mode=one_of("mode", mode, ["reduced", "complete"]))
    return q, r


@operation
def svd(x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`U`, the singular values in falling order, and `V.T`. Without `compute_uv`, only the values."""
    parts = emit_many(linalg.SVD, [_matrices(x)], full_matrices=bool(full_matrices and compute_uv))
    return parts if compute_uv else parts[1]


@operation
def lu_factor(x: Any) -> tuple[Tensor, Tensor]:
    """The LU factorization, as in SciPy: `L` and `U` packed in one matrix, and the pivots. It has no gradient."""
    factors, pivots = emit_many(linalg.LU, [_matrices(x)])
    return factors, pivots


def _noise(x: Tensor) -> float:
    """The fraction of the largest singular value below which one may be rounding error."""
    return max(x.shape[-2:]) * float(np.finfo(x.dtype).eps)


@operation
def pinv(x: Any, rcond: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values of up to `rcond` times the largest count as zero."""
    x = _matrices(x)
    u, values, vh = svd(x, full_matrices=False)
    kept = values > values[..., :1] * (10 * _noise(x) if rcond is None else rcond)
    y = transposed(vh) @ (where(kept, 1 / where(kept, values, 1), 0)[..., None] * transposed(u))

    def gradient(g: Tensor) -> list[Tensor]:  # unlike that of `svd`, it holds for equal singular values too
        yt, gt = transposed(y), transposed(g)
        return [(gt - x @ (y @ gt)) @ (y @ yt) + (yt @ y) @ (gt - (gt @ y) @ x) - yt @ g @ yt]

    return with_gradient([y], [x], gradient)[0]


@operation
def lstsq(a: Any, b: Any, rcond: Any = None) -> Tensor:
    """The least-squares solution of `a @ x = b` with the smallest norm, for one matrix `a`. `rcond` is as in `pinv`."""
    a = _matrices(a)
    return pinv(a, _noise(a) if rcond is None else rcond) @ to_tensor(b)


@operation
def matrix_rank(x: Any, tol: Any = None) -> Tensor:
    """How many singular values exceed `tol`, which by default is the size of the rounding error."""
    x = _matrices(x)
    values = svd(x, compute_uv=False)
    return reduce("sum", values > (values[..., :1] * _noise(x) if tol is None else tol), -1)


@operation
def matrix_power(x: Any, n: int) -> Tensor:
    """The product of `n` copies of `x`, or for a negative `n` of its inverse."""
    _matrices(x, square=True)
    x, (n,) = to_tensor(x), to_ints(n)
    if n <= 0:
        return matrix_power(inv(x), -n) if n else broadcast(eye(x.shape[-1], dtype=x.dtype), x.shape)
    if n == 1:
        return x
    half = matrix_power(x @ x, n // 2)
    return half @ x if n % 2 else half


@operation
def norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector norm along one axis, or a matrix norm over two, with NumPy's `ord`. By default it is Euclidean."""
    x = to_tensor(x)
    axes = [axis_of(a, x.ndim) for a in to_ints(range(x.ndim) if axis is None else axis)]
    if len(axes) != 2 or ord in (None, "fro"):
        return reductions.vector_norm(x, ord, axis, keepdims)
    matrices = widen(moveaxis(x, axes, (-2, -1)))
    if one_of("ord", ord, [None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf]) in ("nuc", 2, -2):
        sizes = svd(matrices, compute_uv=False)
    else:
        sizes = reduce("sum", abs(matrices), -2 if ord in (1, -1) else -1)
    result = rounded_like(reduce("sum" if ord == "nuc" else "max" if ord > 0 else "min", sizes, -1), x)
    return expand_dims(result, axes) if keepdims else result


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {"eig": "Tensors are never complex. Use `eigh`, or `numpy.linalg`.", "jvp": "Use `GradientTape`."},
    )
