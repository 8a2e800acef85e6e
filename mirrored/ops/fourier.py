"""Fourier transforms along the last axis. A complex tensor is a pair: its real and its imaginary part.

On the CPU they are NumPy's, and in a step on a GPU cuFFT's.
"""

from typing import Any

import numpy as np

from mirrored.graph import dtypes, indexing
from mirrored.graph.elementwise import promote, where
from mirrored.graph.fourier import Complex, dft
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor
from mirrored.ops.checks import one_of, positive
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.creation import ones, zeros_like
from mirrored.ops.dispatch import operation
from mirrored.ops.shapes import broadcast_to, concatenate, flip, moveaxis, pad, reshape, swapaxes
from mirrored.ops.updates import segment_sum

# Each window is a - (1 - a) * cos(angle), for one full turn.
_WINDOWS = {"hann": 0.5, "hamming": 0.54}


def _signal(x: Any, axes: int = 1) -> Tensor:
    x = to_tensor(x)
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"A Fourier transform needs floats, but got {x.dtype}.")
    if x.ndim < axes or 0 in x.shape[-axes:]:
        raise ValueError(f"This Fourier transform needs at least {axes} axes, none empty, but got shape {x.shape}.")
    return cast(x, dtypes.widened(x.dtype))


def _complex(x: Any, axes: int = 1) -> Complex:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"`x` must be a pair (real, imaginary) of tensors, but got a {type(x).__name__}.")
    real, imag = promote(_signal(x[0], axes), _signal(x[1], axes))
    if real.shape != imag.shape:
        raise ValueError(f"The real and imaginary parts need one shape, but have {real.shape} and {imag.shape}.")
    return real, imag


def _padded(x: Tensor, before: int, after: int, mode: str = "constant") -> Tensor:
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (before, after)], mode)


def _fitted(x: Tensor, length: int) -> Tensor:
    """Truncate or zero-pad the end of the last axis to `length`."""
    return _padded(x[..., :length], 0, max(length - x.shape[-1], 0))


@operation
def fft(x: Any) -> Complex:
    """The discrete Fourier transform along the last axis. `x` and the result are pairs `(real, imaginary)`."""
    return dft(*_complex(x), -1)


def _in_two_dimensions(x: Any, sign: int) -> Complex:
    real, imag = _complex(x, 2)
    for _ in range(2):
        real, imag = (swapaxes(part, -1, -2) for part in dft(real, imag, sign))
    return real, imag


@operation
def fft2(x: Any) -> Complex:
    """`fft` along the last two axes."""
    return _in_two_dimensions(x, -1)


@operation
def ifft2(x: Any) -> Complex:
    """The inverse of `fft2`."""
    real, imag = _in_two_dimensions(x, 1)
    count = real.shape[-2] * real.shape[-1]
    return real / count, imag / count


@operation
def rfft(x: Any, fft_length: int | None = None) -> Complex:
    """The Fourier transform of a real signal along the last axis, as `(real, imaginary)`.

    The signal is truncated or zero-padded to `fft_length`, and the result has its `fft_length // 2 + 1` distinct terms.
    """
    x = _signal(x)
    length = x.shape[-1] if fft_length is None else positive("fft_length", fft_length)
    x = _fitted(x, length)
    real, imag = dft(x, zeros_like(x), -1)
    return real[..., : length // 2 + 1], imag[..., : length // 2 + 1]


@operation
def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    """The inverse of `rfft`. By default the signal's length is taken to be even."""
    real, imag = _complex(x)
    length = positive("fft_length", 2 * (real.shape[-1] - 1) if fft_length is None else fft_length)
    real, imag = (_fitted(part, length // 2 + 1) for part in (real, imag))
    mirror = slice(1, (length + 1) // 2)  # the terms that were left out are the conjugates of these
    real, imag = (concatenate([a, flip(b[..., mirror], -1)], -1) for a, b in ((real, real), (imag, -imag)))
    return dft(real, imag, 1)[0] / length


def _frames(count: int, length: int, stride: int) -> Tensor:
    return table((count, length), "int32", lambda: np.arange(count)[:, None] * stride + np.arange(length))


@operation
def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    """Split the last axis into windows that start `sequence_stride` apart: `(..., frames, sequence_length)`."""
    x = to_tensor(x)
    length, stride = positive("sequence_length", sequence_length), positive("sequence_stride", sequence_stride)
    count = max((x.shape[-1] - length) // stride + 1, 0)
    return indexing.take(x, _frames(count, length, stride), -1, checked=True)


def _window(window: Any, length: int, fft_length: int, dtype: str) -> Tensor:
    """The window function, zero-padded on both sides to `fft_length`. As in Keras, None means all ones."""
    if fft_length < length:
        raise ValueError(f"`fft_length` must be at least `sequence_length`, but got {fft_length} and {length}.")
    if window is None:
        return ones(fft_length, dtype)
    if isinstance(window, str):
        level = _WINDOWS[one_of("window", window, _WINDOWS)]
        window = level - (1 - level) * np.cos(2 * np.pi * np.arange(length) / length) if length > 1 else [1]
    weights = cast(window, dtype)
    if weights.shape != (length,):
        raise ValueError(f"`window` must have `sequence_length` = {length} values, but has shape {weights.shape}.")
    return _padded(weights, (fft_length - length) // 2, (fft_length - length + 1) // 2)


@operation
def stft(
    x: Any, sequence_length: int, sequence_stride: int, fft_length: int, window: Any = "hann", center: bool = True
) -> Complex:
    """The short-time Fourier transform, as `(real, imaginary)`, each of shape `(..., frames, fft_length // 2 + 1)`.

    Frames have `sequence_length` samples and start `sequence_stride` apart. `window` is "hann", "hamming", None or a
    vector. `center` first pads each end by reflecting `fft_length // 2` samples.
    """
    x = _signal(x)
    weights = _window(window, sequence_length, fft_length, x.dtype)
    x = _padded(x, fft_length // 2, fft_length // 2, "reflect") if center else x
    return rfft(extract_sequences(x, fft_length, sequence_stride) * weights)


def _overlap_added(frames: Tensor, stride: int) -> Tensor:
    *stack, count, length = frames.shape
    samples = moveaxis(reshape(frames, (*stack, count * length)), -1, 0)
    total = segment_sum(samples, reshape(_frames(count, length, stride), -1), length + stride * (count - 1))
    return moveaxis(total, 0, -1)


@operation
def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    """The inverse of `stft` with the same arguments. `length` cuts the result."""
    frames, stride = irfft(_complex(x, 2), fft_length), positive("sequence_stride", sequence_stride)
    weights = _window(window, sequence_length, fft_length, frames.dtype)
    cover = _overlap_added(broadcast_to(weights * weights, frames.shape[-2:]), stride)
    signal = _overlap_added(frames * weights, stride) / where(cover > 1e-10, cover, 1)
    margin = fft_length // 2 if center else 0
    return signal[..., margin : signal.shape[-1] - margin if length is None else margin + length]
