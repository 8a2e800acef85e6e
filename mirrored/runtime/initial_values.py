"""Lazy initial values, so that the host never holds a whole new model.

Where a value can be generated from any offset, each device generates its own shard. Host threads generate the other
values just ahead of their upload.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mirrored.backends.threads import thread_count
from mirrored.compiler import fused_kernels
from mirrored.compiler.program import Buffer, Instruction, StreamId
from mirrored.graph import dtypes
from mirrored.graph.pcg import PCG_UNIFORM, rescaled
from mirrored.graph.tensor import Array, Shape

_SHARE_AHEAD = 1 / 8  # of all the values that are wanted, how much may wait on the host


class Recipe(ABC):
    """How to generate a value. Recipes with the same `repr` give the same value, at any time and in any thread."""

    @abstractmethod
    def array(self, shape: Shape, dtype: str) -> Array: ...


class DeviceRecipe(Recipe):
    """A recipe that a device can run, for floats."""

    @abstractmethod
    def instruction(self, target: Buffer, part: range) -> Instruction:
        """The instruction that fills `target` with that part of the flattened value."""


@dataclass(frozen=True)
class Filled(DeviceRecipe):
    value: float

    def array(self, shape: Shape, dtype: str) -> Array:
        return np.full(shape, self.value, dtypes.to_numpy(dtype))

    def instruction(self, target: Buffer, part: range) -> Instruction:
        return fused_kernels.fill(target, self.array((), target.dtype).item())


@dataclass(frozen=True)
class Uniform(DeviceRecipe):
    seed: int
    low: float
    high: float

    def array(self, shape: Shape, dtype: str) -> Array:
        values = np.random.default_rng(self.seed).random(shape, np.float32)
        return np.asarray(rescaled(values, self.high - self.low, self.low), dtypes.to_numpy(dtype))

    def instruction(self, target: Buffer, part: range) -> Instruction:
        attrs = {"seed": self.seed, "part": part, "scale": self.high - self.low, "offset": self.low}
        return Instruction(PCG_UNIFORM.name, StreamId(target.replica), (), (target,), attrs | {"dtype": target.dtype})


@dataclass(frozen=True)
class Normal(Recipe):
    """Normal values, for the host only: NumPy rejects some draws, so where a shard starts is not known beforehand."""

    seed: int
    mean: float
    stddev: float
    truncated: bool = False  # whether values over two standard deviations from the mean are drawn again

    def array(self, shape: Shape, dtype: str) -> Array:
        generator = np.random.default_rng(self.seed)
        values = generator.standard_normal(shape, np.float32)
        outside = np.flatnonzero((values < -2) | (values > 2)) if self.truncated else np.arange(0)
        while outside.size:
            values.reshape(-1)[outside] = again = generator.standard_normal(outside.size, np.float32)
            outside = outside[np.abs(again) > 2]
        return np.asarray(rescaled(values, self.stddev, self.mean), dtypes.to_numpy(dtype))


class Deferred(NamedTuple):
    """A value that has not been made yet."""

    shape: Shape
    dtype: np.dtype
    recipe: Recipe

    @property
    def on_devices(self) -> DeviceRecipe | None:
        """The recipe, if a device can follow it."""
        return self.recipe if isinstance(self.recipe, DeviceRecipe) and dtypes.is_float(self.dtype.name) else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def make(self) -> Array:
        return self.recipe.array(self.shape, self.dtype.name)


def made_ahead(values: Sequence[Deferred]) -> Generator[Array]:
    """Yield each value in turn, while threads generate the next few."""
    room, jobs = _SHARE_AHEAD * sum(value.nbytes for value in values), deque[Future[Array]]()
    with ThreadPoolExecutor(count := thread_count(), thread_name_prefix="mirrored") as pool:
        for number, value in enumerate(values):
            while jobs and (len(jobs) > count or sum(v.nbytes for v in values[number - len(jobs) : number + 1]) > room):
                yield jobs.popleft().result()
            jobs.append(pool.submit(value.make))
        while jobs:
            yield jobs.popleft().result()
