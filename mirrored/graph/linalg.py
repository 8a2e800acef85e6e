"""Primitives of linear algebra, on stacks of matrices in float32 or float64.

NumPy computes them on the CPU. A GPU's graph can hold none: small systems fall back on `elimination`, and for the rest
the host calls cuSOLVER or NumPy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirrored.graph import elimination
from mirrored.graph.elementwise import broadcast, or_zeros, where
from mirrored.graph.host import on_host
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.primitive import PRIMITIVES, Kind, Labels, Primitive, Spec
from mirrored.graph.shapes import transpose
from mirrored.graph.tensor import Array, Node, Tensor, constant
from mirrored.graph.trace import emit

_FIRST, _SECOND = (True, False), (False, True)  # which operand of a product is transposed


def solve(a: Tensor, b: Tensor) -> Tensor:
    """Solve a x = b, for stacks of one shape. A singular matrix gives values that are not finite."""
    return emit(SOLVE, [a, b])


def inverse(a: Tensor) -> Tensor:
    return solve(a, broadcast(_eye(a), a.shape))


def transposed(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def _eye(like: Tensor) -> Tensor:
    return constant(np.eye(like.shape[-1]), like.dtype)


def _symmetric(x: Tensor) -> Tensor:
    return (x + transposed(x)) / 2


def _lower(x: Tensor, diagonal: float) -> Tensor:
    """The lower triangle, with the diagonal multiplied by a number."""
    size = x.shape[-1]
    return x * constant(np.tri(size, k=-1) + diagonal * np.eye(size), x.dtype)


def _inverse_gaps(values: Tensor) -> Tensor:
    """1 / (values[j] - values[i]) at (i, j), and 0 where they are equal."""
    gaps = values[..., None, :] - values[..., None]
    return where(gaps == 0, 0, 1 / where(gaps == 0, 1, gaps))


# NumPy rules


def _nan_on_failure(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a LAPACK call to give NaN, shaped like its last operand. An error would cut the step short."""

    def evaluate(*arrays: Array) -> Array:
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            if arrays[0].ndim == 2:
                return np.full_like(arrays[-1], np.nan)
            return np.stack(list(map(evaluate, *arrays)))

    return evaluate


def _on_finite(function: Callable[..., Any]) -> Callable[..., tuple[Array, ...]]:
    """Wrap an iterative method to give NaN for a matrix that is not finite, on which it would raise."""

    def evaluate(a: Array, **attrs: Any) -> tuple[Array, ...]:
        finite = np.asarray(np.isfinite(a).all((-2, -1)))
        results = function(np.where(finite[..., None, None], a, 0), **attrs)
        return tuple(np.where(finite.reshape(finite.shape + (1,) * (y.ndim - finite.ndim)), y, np.nan) for y in results)

    return evaluate


def _lu(a: Array) -> tuple[Array, Array]:
    lu = a.reshape(-1, *a.shape[-2:]).copy()
    each, pivots = np.arange(len(lu)), np.zeros((len(lu), min(a.shape[-2:])), np.int32)
    for k in range(pivots.shape[1]):
        best = pivots[:, k] = k + np.abs(lu[:, k:, k]).argmax(1)
        lu[each, k], lu[each, best] = lu[each, best], lu[each, k]
        lu[:, k + 1 :, k] /= np.where(lu[:, k, k] == 0, 1, lu[:, k, k])[:, None]
        lu[:, k + 1 :, k + 1 :] -= lu[:, k + 1 :, k, None] * lu[:, None, k, k + 1 :]
    return lu.reshape(a.shape), pivots.reshape(*a.shape[:-2], -1)


# Gradients. Each takes the operands, the results, and the results' gradients.


def _solve_gradient(a: Tensor, b: Tensor, x: Tensor, dx: Tensor) -> Sequence[Tensor]:
    db = solve(transposed(a), dx)
    return -stacked_matmul(db, x, _SECOND), db


def _slogdet_gradient(a: Tensor, sign: Tensor, size: Tensor, d_sign: Tensor, d_size: Tensor) -> Sequence[Tensor]:
    return [d_size[..., None, None] * transposed(inverse(a))]


def _cholesky_gradient(a: Tensor, factor: Tensor, g: Tensor) -> Sequence[Tensor]:
    undo = inverse(factor)
    return [
        _symmetric(stacked_matmul(undo, stacked_matmul(_lower(stacked_matmul(factor, g, _FIRST), 0.5), undo), _FIRST))
    ]


def _eigh_gradient(a: Tensor, w: Tensor, v: Tensor, dw: Tensor, dv: Tensor) -> Sequence[Tensor]:
    inner = _eye(a) * dw[..., None] + _inverse_gaps(w) * stacked_matmul(v, dv, _FIRST)
    return [_symmetric(stacked_matmul(stacked_matmul(v, inner), v, _SECOND))]


def _qr_gradient(a: Tensor, q: Tensor, r: Tensor, dq: Tensor, dr: Tensor, mode: str) -> Sequence[Tensor]:
    if r.shape[-2] != r.shape[-1]:
        raise NotImplementedError(f"`qr` has a gradient only where R is square, but R has shape {r.shape}.")
    inner = _lower(stacked_matmul(r, dr, _SECOND) - stacked_matmul(dq, q, _FIRST), 0.5)
    return [transposed(solve(r, transposed(dq + stacked_matmul(q, inner + transposed(inner)))))]


def _svd_gradient(a: Tensor, *tensors: Tensor, full_matrices: bool) -> Sequence[Tensor]:
    u, s, vh, du, ds, dvh = tensors
    if u.shape != (*a.shape[:-1], s.shape[-1]) or vh.shape[-2] != s.shape[-1]:
        raise NotImplementedError("`svd` of a matrix that is not square has a gradient only with full_matrices=False.")
    left, right, gaps = stacked_matmul(u, du, _FIRST), stacked_matmul(vh, dvh, _SECOND), _inverse_gaps(s * s)
    inner = gaps * ((left - transposed(left)) * s[..., None, :] + (right - transposed(right)) * s[..., None])
    undo = where(s == 0, 0, 1 / where(s == 0, 1, s))
    rows = stacked_matmul(u, inner + _eye(inner) * ds[..., None]) + (du - stacked_matmul(u, left)) * undo[..., None, :]
    return [
        stacked_matmul(rows, vh) + stacked_matmul(u, undo[..., None] * (dvh - stacked_matmul(transposed(right), vh)))
    ]


# Shapes


def _stacked(a: Tensor, *shapes: tuple[int, ...]) -> list[Spec]:
    return [((*a.shape[:-2], *shape), a.dtype) for shape in shapes]


def _qr_specs(a: Tensor, mode: str) -> list[Spec]:
    rows, columns = a.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return _stacked(a, (rows, inner), (inner, columns))


def _svd_specs(a: Tensor, full_matrices: bool) -> list[Spec]:
    (rows, columns), rank = a.shape[-2:], min(a.shape[-2:])
    return _stacked(a, (rows, rows if full_matrices else rank), (rank,), (columns if full_matrices else rank, columns))


def _stack_axes(a: Tensor, *others: Tensor, **attrs: Any) -> list[Labels]:
    return [[axis if axis < a.ndim - 2 else None for axis in range(x.ndim)] for x in (a, *others)]


def _define(
    name: str,
    infer: Callable[..., list[Spec]],
    evaluate: Callable[..., Any],
    gradient: Callable[..., Sequence[Tensor]] | None,
    decomposition: Callable[..., Sequence[Tensor]] | None = None,
) -> Primitive:
    def vjp(node: Node, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor]:
        if gradient is None:
            raise NotImplementedError(f"`{name}` has no gradient. Use `solve`, or wrap it in `stop_gradient`.")
        filled = (or_zeros(g, y) for y, g in zip(node.outputs, given, strict=True))
        return gradient(*node.inputs, *node.outputs, *filled, **node.attrs)

    def fallback(*operands: Tensor, **attrs: Any) -> Sequence[Tensor]:
        if decomposition and operands[0].shape[-1] <= elimination.LARGEST:
            return decomposition(*operands)
        return on_host(PRIMITIVES[name], *operands, **attrs)

    return Primitive(name, Kind.KERNEL, infer, evaluate, vjp=vjp, axes=_stack_axes, decomposition=fallback)


SOLVE = _define(
    "solve", lambda a, b: [(b.shape, b.dtype)], _nan_on_failure(np.linalg.solve), _solve_gradient, elimination.solve
)
SLOGDET = _define("slogdet", lambda a: _stacked(a, (), ()), np.linalg.slogdet, _slogdet_gradient, elimination.slogdet)
CHOLESKY = _define(
    "cholesky",
    lambda a: [(a.shape, a.dtype)],
    _nan_on_failure(np.linalg.cholesky),
    _cholesky_gradient,
    elimination.cholesky,
)
EIGH = _define("eigh", lambda a: _stacked(a, a.shape[-1:], a.shape[-2:]), _on_finite(np.linalg.eigh), _eigh_gradient)
QR = _define("qr", _qr_specs, _on_finite(np.linalg.qr), _qr_gradient)
SVD = _define("svd", _svd_specs, _on_finite(np.linalg.svd), _svd_gradient)
LU = _define("lu_factor", lambda a: [(a.shape, a.dtype), ((*a.shape[:-2], min(a.shape[-2:])), "int32")], _lu, None)
