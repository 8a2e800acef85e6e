"""Initial values for weights. They depend only on the seed, not on the devices.

`fan_in` and `fan_out` are the numbers of a weight's inputs and outputs, each times the window size for a convolution.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mirrored import random, seeds, serialization
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Shape, Tensor
from mirrored.graph.trace import tracing
from mirrored.omitted import explain_omitted
from mirrored.ops.core import to_ints
from mirrored.random import Seed
from mirrored.runtime.initial_values import Filled, Normal, Recipe, Uniform

__all__ = [
    "Constant", "GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "Identity", "Initializer",
    "LecunNormal", "LecunUniform", "Ones", "Orthogonal", "RandomNormal", "RandomUniform", "TruncatedNormal",
    "VarianceScaling", "Zeros", "constant", "deserialize", "get", "glorot_normal", "glorot_uniform",
    "he_normal", "he_uniform", "identity", "lecun_normal", "lecun_uniform", "ones", "orthogonal",
    "random_normal", "random_uniform", "serialize", "truncated_normal", "variance_scaling", "zeros",
]  # fmt: skip

_TRUNCATED_STDDEV = 0.8796256610342398  # of a standard normal that is cut off at -2 and 2

_catalog: serialization.Catalog[Any] = serialization.Catalog("initializer")


class Initializer(serialization.Configurable):
    """Base class of initializers. Subclass it and define `__call__(self, shape, dtype=None)`."""

    def __call__(self, shape: Sequence[int], dtype: Any = None) -> Tensor:
        shape, dtype = to_ints(shape), dtypes.standardize(dtype or "float32")
        recipe = self._recipe(shape)
        values = recipe.array(shape, dtype) if recipe else self._values(shape)
        return Tensor(shape, dtype, np.asarray(values, dtypes.to_numpy(dtype)))

    def _recipe(self, shape: Shape) -> Recipe | None:
        """A description from which the values can be generated later. A subclass defines this or `_values`."""
        return None

    def _values(self, shape: Shape) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(self, shape, dtype=None)`.")

    def _recipe_for_later(self, shape: Shape) -> Recipe | None:
        """The recipe for deferred initialization. None for a user's subclass, or if an option is an array."""
        options = (value for name, value in vars(self).items() if name in ("minval", "maxval", "mean", "stddev"))
        can_wait = type(self).__module__ == __name__ and all(type(value) in (int, float) for value in options)
        return self._recipe(shape) if can_wait else None


class Zeros(Initializer):
    """Fills a weight with 0."""

    def _recipe(self, shape: Shape) -> Recipe:
        return Filled(0)


class Ones(Initializer):
    """Fills a weight with 1."""

    def _recipe(self, shape: Shape) -> Recipe:
        return Filled(1)


class Constant(Initializer):
    """Fills a weight with `value`: a number, or an array that broadcasts to its shape."""

    def __init__(self, value: Any = 0.0) -> None:
        if isinstance(value, dict):  # how Keras's files hold an array
            value = value["config"]["value"]
        self.value = value if isinstance(value, int | float) else np.asarray(value)

    def _recipe(self, shape: Shape) -> Recipe | None:
        return Filled(self.value) if isinstance(self.value, int | float) else None

    def _values(self, shape: Shape) -> Array:
        return np.full(shape, self.value)


class Identity(Initializer):
    """`gain` on the diagonal of a matrix, which need not be square, and 0 elsewhere."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    def _values(self, shape: Shape) -> Array:
        if len(shape) != 2:
            raise ValueError(f"The Identity initializer makes only matrices, but got shape {shape}.")
        return self.gain * np.eye(shape[0], shape[1])


class _Random(Initializer):
    """As in Keras, one instance gives the same numbers at every call, unless its seed is a generator."""

    def __init__(self, seed: Seed = None) -> None:
        self.seed = seed
        self._source = seeds.next_seed() if seed is None else seed

    def _next_seed(self) -> int:
        with tracing(None):
            return int(random.next_keys(self._source)[0]) % 2**64


class RandomUniform(_Random):
    """Uniform from `minval` to `maxval`. An instance repeats its numbers, unless `seed` is a `SeedGenerator`."""

    def __init__(self, minval: float = -0.05, maxval: float = 0.05, seed: Seed = None) -> None:
        super().__init__(seed)
        self.minval, self.maxval = minval, maxval

    def _recipe(self, shape: Shape) -> Recipe:
        return Uniform(self._next_seed(), self.minval, self.maxval)


class RandomNormal(_Random):
    """Normal with `mean` and `stddev`. An instance repeats its numbers, unless `seed` is a `SeedGenerator`."""

    def __init__(self, mean: float = 0.0, stddev: float = 0.05, seed: Seed = None) -> None:
        super().__init__(seed)
        self.mean, self.stddev = mean, stddev

    def _recipe(self, shape: Shape) -> Recipe:
        return Normal(self._next_seed(), self.mean, self.stddev)


class TruncatedNormal(RandomNormal):
    """Like `RandomNormal`, but values more than two standard deviations from the mean are drawn again."""

    def _recipe(self, shape: Shape) -> Recipe:
        return Normal(self._next_seed(), self.mean, self.stddev, truncated=True)


class Orthogonal(_Random):
    """A random orthogonal matrix times `gain`. All axes but the last count as its rows.

    If it is not square, its rows or its columns are orthonormal, whichever are fewer.
    """

    def __init__(self, gain: float = 1.0, seed: Seed = None) -> None:
        super().__init__(seed)
        self.gain = gain

    def _values(self, shape: Shape) -> Array:
        if len(shape) < 2:
            raise ValueError(f"The Orthogonal initializer needs two axes or more, but got shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(Normal(self._next_seed(), 0, 1).array((max(rows, columns), min(rows, columns)), "float32"))
        q *= self.gain * np.sign(np.diag(r))  # makes every orthogonal matrix equally likely
        return np.ascontiguousarray(q.T if rows < columns else q).reshape(shape)


class VarianceScaling(_Random):
    """Random values with a variance of `scale / fan`.

    - `mode`: the fan, which is "fan_in", "fan_out" or their mean, "fan_avg".
    - `distribution`: "truncated_normal", "untruncated_normal" or "uniform".
    - `input_axes`, `output_axes`: the axes whose sizes make up `fan_in` and `fan_out`, if not the usual ones.
    """

    def __init__(
        self,
        scale: float = 1.0,
        mode: str = "fan_in",
        distribution: str = "truncated_normal",
        seed: Seed = None,
        input_axes: Sequence[int] | None = None,
        output_axes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(seed)
        distribution = "truncated_normal" if distribution == "normal" else distribution
        if scale <= 0:
            raise ValueError(f"VarianceScaling's scale must be positive, but got {scale}.")
        if mode not in ("fan_in", "fan_out", "fan_avg"):
            raise ValueError(f"mode must be 'fan_in', 'fan_out' or 'fan_avg', but got {mode!r}.")
        if distribution not in ("uniform", "truncated_normal", "untruncated_normal"):
            raise ValueError(
                f"distribution must be 'uniform', 'truncated_normal' or 'untruncated_normal', but got {distribution!r}."
            )
        self.scale, self.mode, self.distribution = scale, mode, distribution
        self.input_axes, self.output_axes = input_axes, output_axes

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments. Unset axes are left out, since older versions of Keras 3 refuse them."""
        return {k: v for k, v in super().get_config().items() if v is not None or not k.endswith("_axes")}

    def _fans(self, shape: Shape) -> tuple[int, int]:
        if self.input_axes is not None and self.output_axes is not None:
            return math.prod(shape[a] for a in self.input_axes), math.prod(shape[a] for a in self.output_axes)
        if len(shape) < 2:
            return math.prod(shape), math.prod(shape)
        return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]

    def _recipe(self, shape: Shape) -> Recipe:
        fan_in, fan_out = self._fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]
        stddev = math.sqrt(self.scale / max(fan, 1))
        if self.distribution == "uniform":
            return Uniform(self._next_seed(), -math.sqrt(3) * stddev, math.sqrt(3) * stddev)
        if self.distribution == "truncated_normal":
            return Normal(self._next_seed(), 0, stddev / _TRUNCATED_STDDEV, truncated=True)
        return Normal(self._next_seed(), 0, stddev)


class _Preset(VarianceScaling):
    _settings: tuple[float, str, str]

    def __init__(
        self,
        seed: Seed = None,
        input_axes: Sequence[int] | None = None,
        output_axes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(*self._settings, seed, input_axes, output_axes)


class GlorotUniform(_Preset):
    """Uniform within ±sqrt(6 / (fan_in + fan_out))."""

    _settings = (1.0, "fan_avg", "uniform")


class GlorotNormal(_Preset):
    """Truncated normal, with a variance of 2 / (fan_in + fan_out)."""

    _settings = (1.0, "fan_avg", "truncated_normal")


class HeUniform(_Preset):
    """Uniform within ±sqrt(6 / fan_in)."""

    _settings = (2.0, "fan_in", "uniform")


class HeNormal(_Preset):
    """Truncated normal, with a variance of 2 / fan_in."""

    _settings = (2.0, "fan_in", "truncated_normal")


class LecunUniform(_Preset):
    """Uniform within ±sqrt(3 / fan_in)."""

    _settings = (1.0, "fan_in", "uniform")


class LecunNormal(_Preset):
    """Truncated normal, with a variance of 1 / fan_in."""

    _settings = (1.0, "fan_in", "truncated_normal")


zeros = _catalog.add("zeros", "zero")(Zeros)
ones = _catalog.add("ones", "one")(Ones)
constant = _catalog.add("constant")(Constant)
identity = _catalog.add("identity", "IdentityInitializer")(Identity)
random_uniform = _catalog.add("random_uniform", "uniform")(RandomUniform)
random_normal = _catalog.add("random_normal", "normal")(RandomNormal)
truncated_normal = _catalog.add("truncated_normal")(TruncatedNormal)
orthogonal = _catalog.add("orthogonal", "OrthogonalInitializer")(Orthogonal)
variance_scaling = _catalog.add("variance_scaling")(VarianceScaling)
glorot_uniform = _catalog.add("glorot_uniform")(GlorotUniform)
glorot_normal = _catalog.add("glorot_normal")(GlorotNormal)
he_uniform = _catalog.add("he_uniform")(HeUniform)
he_normal = _catalog.add("he_normal")(HeNormal)
lecun_uniform = _catalog.add("lecun_uniform")(LecunUniform)
lecun_normal = _catalog.add("lecun_normal")(LecunNormal)


def get(identifier: Any) -> Any:
    """Look up an initializer by name or config. A callable or None is returned as it is."""
    initializer = _catalog.get(identifier)
    if initializer is not None and not callable(initializer):
        raise ValueError(
            f"An initializer must be a name or a callable, but got {identifier!r}. "
            "For given values, use `initializers.Constant(values)`."
        )
    return initializer


def serialize(initializer: Any) -> Any:
    """An initializer's class name and config, ready for JSON."""
    return serialization.serialize(initializer)


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """The inverse of `serialize`. `custom_objects` maps names to your own classes and functions."""
    with serialization.custom_object_scope(custom_objects):
        return get(config)


if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            "IdentityInitializer": "Use `Identity`.",
            "OrthogonalInitializer": "Use `Orthogonal`.",
            "STFT STFTInitializer stft": "Compute the kernel with `scipy.signal`, and pass it to `Constant`.",
        },
    )
