"""The discrete Fourier transform, on complex numbers that are kept as a real and an imaginary tensor."""

import math

import numpy as np

from mirrored.graph.custom import split
from mirrored.graph.elementwise import cast
from mirrored.graph.matmul import matmul
from mirrored.graph.primitive import Kind, Primitive, like_first
from mirrored.graph.shapes import concatenate, reshape, transpose
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.graph.trace import emit

Complex = tuple[Tensor, Tensor]

_LARGEST_MATRIX = 256  # a longer transform is split into two shorter ones, if its length has a factor


def dft(real: Tensor, imag: Tensor, sign: int) -> Complex:
    """y[k] = sum(x[j] * exp(sign * 2πi * jk / n)) along the last axis, with no scaling either way."""
    if real.shape[-1] == 1:
        return real, imag
    return _parts(emit(DFT, [_paired(real, imag)], sign=sign))


def _paired(real: Tensor, imag: Tensor) -> Tensor:
    """Interleave the real and imaginary parts along a new last axis, as the primitive and cuFFT take them."""
    return concatenate([reshape(part, (*part.shape, 1)) for part in (real, imag)], -1)


def _parts(x: Tensor) -> Complex:
    real, imag = (reshape(part, x.shape[:-1]) for part in split(x, [1, 1], -1))
    return real, imag


def _evaluate(x: Array, sign: int) -> Array:
    numbers = x[..., 0] + 1j * x[..., 1].astype(np.float64)
    y = np.fft.fft(numbers) if sign < 0 else np.fft.ifft(numbers, norm="forward")
    return np.stack([y.real, y.imag], -1)


def _by_products(x: Tensor, sign: int) -> list[Tensor]:
    """The DFT by matmuls, for ONNX or a GPU with no cuFFT. It uses float64, since float32 may round to TF32."""
    return [cast(_paired(*_transform(*_parts(cast(x, "float64")), sign)), x.dtype)]


def _transform(a: Tensor, b: Tensor, sign: int) -> Complex:
    """Cooley-Tukey: transform the columns of a matrix, multiply by the twiddle factors, and transform the rows."""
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


DFT: Primitive = Primitive(
    "dft",
    Kind.LIBRARY,
    infer=like_first,
    evaluate=_evaluate,
    gradient=lambda g, y, x, sign: [emit(DFT, [g], sign=-sign)],
    axes=lambda x, y, sign: [[*range(x.ndim - 2), None, None]] * 2,
    decomposition=_by_products,
)
