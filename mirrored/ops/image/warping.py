"""Geometric transforms, which sample images at coordinates that may be computed in the step."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

import mirrored.random
from mirrored.graph import dtypes, indexing, linalg
from mirrored.graph.normalization import widen
from mirrored.graph.shapes import reshape
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor
from mirrored.ops import arithmetic
from mirrored.ops.arithmetic import clip, floor, minimum, sign, where
from mirrored.ops.checks import one_of
from mirrored.ops.core import cast, to_tensor
from mirrored.ops.creation import ones_like, zeros_like
from mirrored.ops.dispatch import operation
from mirrored.ops.image.filters import gaussian_blur
from mirrored.ops.image.layout import as_images, in_format
from mirrored.ops.shapes import concatenate, stack, unstack

# For each mode, the valid index that replaces an index outside an axis of `size`.
FILL_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda i, size: clip(i, 0, size - 1),
    "nearest": lambda i, size: clip(i, 0, size - 1),
    "wrap": lambda i, size: i % size,
    "reflect": lambda i, size: minimum(i % (2 * size), (-1 - i) % (2 * size)),
    "mirror": lambda i, size: minimum(i % max(2 * size - 2, 1), -i % max(2 * size - 2, 1)),
}


@operation
def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Warp images by the projective `transform` `(a0, a1, a2, b0, b1, b2, c0, c1)`, of shape `(8,)` or `(batch, 8)`.

    The pixel at (x, y) is read from (a0 x + a1 y + a2, b0 x + b1 y + b2) / (c0 x + c1 y + 1). `fill_mode` says what
    lies outside the image: "constant" (`fill_value`), "nearest", "wrap", "reflect" or "mirror".
    """
    pixels, numbers = as_images(images, data_format), cast(transform, "float32")
    one_of("interpolation", interpolation, ["nearest", "bilinear"])
    one_of("fill_mode", fill_mode, list(FILL_MODES))
    if numbers.shape not in ((8,), (1, 8), (*pixels.shape[:-3], 8)):
        raise ValueError(f"`transform` needs 8 numbers for each image of {pixels.shape}, but has {numbers.shape}.")
    a0, a1, a2, b0, b1, b2, c0, c1 = (reshape(numbers[..., i], (-1, 1, 1)) for i in range(8))
    y, x = pixel_grid(pixels)
    depth = c0 * x + c1 * y + 1
    rows, columns = (b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth
    result = sample(pixels, rows, columns, interpolation, fill_mode, fill_value)
    result = result if dtypes.is_float(pixels.dtype) else arithmetic.round(result)
    return in_format(cast(result, pixels.dtype), data_format)


def pixel_grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of every pixel, each of shape (pixels, 1)."""
    height, width = images.shape[-3:-1]
    grid = table((2, height * width, 1), "float32", lambda: np.indices((height, width)))
    return grid[0], grid[1]


def sample(
    images: Tensor, rows: Tensor, columns: Tensor, interpolation: str, fill_mode: str, fill_value: float
) -> Tensor:
    """Interpolate `images` at coordinates of shape (batch or 1, pixels, 1), giving float images of the same shape."""
    height, width, channels = images.shape[-3:]
    flat, inside = reshape(images, (math.prod(images.shape[:-3]), height * width, channels)), FILL_MODES[fill_mode]
    terms = []
    for row, row_weight in _neighbours(rows, interpolation):
        for column, column_weight in _neighbours(columns, interpolation):
            top, left = inside(row, height), inside(column, width)
            index = top * width + left
            pixel = widen(indexing.gather(flat, reshape(index, index.shape[:2])))
            if fill_mode == "constant":
                pixel = where((top == row) & (left == column), pixel, fill_value)
            terms.append(pixel * row_weight * column_weight)
    return reshape(sum(terms[1:], terms[0]), images.shape)


def _neighbours(place: Tensor, interpolation: str) -> list[tuple[Tensor, Any]]:
    """The integer coordinates around `place` on one axis, each with its interpolation weight."""
    if interpolation == "nearest":
        return [(cast(sign(place) * floor(abs(place) + 0.5), "int32"), 1)]
    below, share = cast(floor(place), "int32"), place - floor(place)
    return [(below, 1 - share), (below + 1, share)]


@operation
def perspective_transform(
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """Warp images to move four `(x, y)` start points to four end points. Each set is `(4, 2)` or `(batch, 4, 2)`."""
    transform = homography(start_points, end_points)
    return affine_transform(images, transform, interpolation, "constant", fill_value, data_format)


def homography(start_points: Any, end_points: Any) -> Tensor:
    """The `transform` for `affine_transform` that reads each end point from its start point."""
    starts, ends = cast(start_points, "float64"), cast(end_points, "float64")
    if starts.shape != ends.shape or starts.shape[-2:] != (4, 2) or starts.ndim > 3:
        raise ValueError(f"Both sets of points must be (4, 2) or (batch, 4, 2), not {starts.shape} and {ends.shape}.")
    (u, v), (x, y) = unstack(starts, axis=-1), unstack(ends, axis=-1)
    one, zero = ones_like(x), zeros_like(x)
    equations = [[x, y, one, zero, zero, zero, -u * x, -u * y], [zero, zero, zero, x, y, one, -v * x, -v * y]]
    matrix = concatenate([stack(terms, -1) for terms in equations], -2)
    return cast(linalg.solve(matrix, concatenate([u, v], -1)[..., None])[..., 0], "float32")


@operation
def elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: float = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Tensor:
    """Distort images by a smooth random displacement of each pixel.

    The displacements are normal noise with standard deviation `sigma`, blurred by a Gaussian of that width, times
    `alpha`.
    """
    x, sigma = as_images(images, data_format), float(sigma)
    one_of("interpolation", interpolation, ["nearest", "bilinear"])
    one_of("fill_mode", fill_mode, list(FILL_MODES))
    noise = mirrored.random.normal((*x.shape[:-1], 2), stddev=sigma, seed=seed)
    moves = alpha * gaussian_blur(noise, int(6 * sigma) | 1, (sigma, sigma), "channels_last")
    moves, (rows, columns) = reshape(moves, (-1, x.shape[-3] * x.shape[-2], 2)), pixel_grid(x)
    result = sample(x, rows + moves[..., :1], columns + moves[..., 1:], interpolation, fill_mode, fill_value)
    return in_format(cast(result, x.dtype), data_format)


@operation
def map_coordinates(
    inputs: Any, coordinates: Any, order: int, fill_mode: str = "constant", fill_value: float = 0
) -> Tensor:
    """Sample `inputs` at fractional indices. `coordinates[axis]` holds the indices along that axis.

    An `order` of 0 takes the nearest element, and 1 interpolates linearly. `fill_mode` is as in `affine_transform`.
    """
    x, places = to_tensor(inputs), widen(to_tensor(coordinates))
    interpolation = ["nearest", "bilinear"][one_of("order", order, [0, 1])]
    inside = FILL_MODES[one_of("fill_mode", fill_mode, FILL_MODES)]
    if places.ndim < 2 or len(places) != x.ndim:
        raise ValueError(f"`coordinates` needs a row for each axis of {x.shape}, but has shape {places.shape}.")
    result = to_tensor(0)
    for corner in product(*(_neighbours(place, interpolation) for place in places)):
        indices = [inside(index, size) for (index, _), size in zip(corner, x.shape, strict=True)]
        value = widen(x[tuple(indices)])
        for (index, _), kept in zip(corner, indices, strict=True):
            value = where(index == kept, value, fill_value) if fill_mode == "constant" else value
        result = result + math.prod((weight for _, weight in corner), start=value)
    return cast(result if dtypes.is_float(x.dtype) else arithmetic.round(result), x.dtype)
