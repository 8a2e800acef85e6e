"""The discrete Fourier transform, on complex numbers that are kept as a real and an imaginary tensor."""

import math
from collections.abc import Sequence

import numpy as np

from mirrored.graph.elementwise import cast, full
from mirrored.graph.matmul import matmul
from mirrored.graph.primitive import Kind, Labels, Primitive
from mirrored.graph.shapes import reshape, transpose
from mirrored.graph.tensor import Array, Node, Tensor, constant
from mirrored.graph.trace import emit_many

Complex = tuple[Tensor, Tensor]

_LARGEST_MATRIX = 256  # a longer transform is split into two shorter ones, if its length has a factor


def dft(real: Tensor, imag: Tensor, sign: int) -> Complex:
    """y[k] = sum(x[j] * exp(sign * 2πi * jk / n)) along the last axis, with no scaling either way."""
    a, b = emit_many(DFT, [real, imag], sign=sign)
    return a, b


def _evaluate(real: Array, imag: Array, sign: int) -> tuple[Array, Array]:
    x = real + 1j * imag.astype(np.float64)
    y = np.fft.fft(x) if sign < 0 else np.fft.ifft(x, norm="forward")
    return y.real, y.imag


def _vjp(node: Node, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> Complex:
    real, imag = (full(node.output.shape, 0, node.output.dtype) if g is None else g for g in given)
    return dft(real, imag, -node.attrs["sign"])


def _by_products(real: Tensor, imag: Tensor, sign: int) -> Complex:
    """In float64, since a GPU may round the operands of a float32 product to 10 bits."""
    a, b = _transform(cast(real, "float64"), cast(imag, "float64"), sign)
    return cast(a, real.dtype), cast(b, real.dtype)


def _transform(a: Tensor, b: Tensor, sign: int) -> Complex:
    """Cooley and Tukey's split: transform the columns of a matrix, turn each entry, and transform the rows."""
    *stack, length = a.shape
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LARGEST_MATRIX or rows == 1:
        cos, sin = _roots(length, length, length, sign)
        return matmul(a, cos) - matmul(b, sin), matmul(a, sin) + matmul(b, cos)
    swap = [*range(len(stack)), -1, -2]
    a, b = (transpose(reshape(part, (*stack, rows, length // rows)), swap) for part in (a, b))
    a, b = _transform(a, b, sign)
    cos, sin = _roots(length // rows, rows, length, sign)
    a, b = _transform(transpose(a * cos - b * sin, swap), transpose(a * sin + b * cos, swap), sign)
    return reshape(transpose(a, swap), (*stack, length)), reshape(transpose(b, swap), (*stack, length))


def _roots(rows: int, columns: int, length: int, sign: int) -> Complex:
    angles = sign * 2 * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length
    return constant(np.cos(angles), "float64"), constant(np.sin(angles), "float64")


def _axes(*tensors: Tensor, sign: int) -> list[Labels]:
    return [[*range(x.ndim - 1), None] for x in tensors]


DFT = Primitive(
    "dft",
    Kind.KERNEL,
    infer=lambda real, imag, sign: [(real.shape, real.dtype)] * 2,
    evaluate=_evaluate,
    vjp=_vjp,
    axes=_axes,
    decomposition=_by_products,
)
