"""Any stretch of the uniform numbers that NumPy's default generator, PCG64, gives for a seed.

The generator can jump ahead, so a device draws its own shard of a weight, and gets the values that the host would.
"""

import numpy as np

from mirrored.graph.primitive import Kind, Primitive
from mirrored.graph.tensor import Array


def generator_at(seed: int, start: int) -> np.random.PCG64:
    """The generator, advanced to float number `start`. A step gives two floats, so an odd `start` is the second."""
    return np.random.PCG64(seed).advance(start // 2)


def rescaled(values: Array, scale: float, offset: float) -> Array:
    """`values * scale + offset`, in place, since a new array for a large weight costs as much as drawing it."""
    values *= scale
    values += offset
    return values


def _uniform(seed: int, part: range, scale: float, offset: float, **_: object) -> Array:
    """That part of the seed's float32 numbers, which lie from `offset` to `offset + scale`."""
    skipped = part.start % 2
    values = np.random.Generator(generator_at(seed, part.start)).random(skipped + len(part), np.float32)
    return rescaled(values[skipped:], scale, offset)


PCG_UNIFORM = Primitive(
    "pcg_uniform",
    Kind.KERNEL,
    lambda part, dtype, **_: ((len(part),), dtype),
    _uniform,
    differentiable=False,
    takes_huge_tensors=True,
)
