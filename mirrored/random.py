"""Random tensors. Each number depends on a key and on its place in the global batch, never on the devices.

`seed` is a `SeedGenerator`, which gives new numbers at each call and each step; an integer, which gives the
same numbers every time; or None, for a global generator that `utils.set_random_seed` resets.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mirrored import ops, seeds
from mirrored.graph import dtypes, elementwise, indexing
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import require
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.trace import compiling, emit, is_general
from mirrored.ops.core import rounded_like, to_ints, to_tensor
from mirrored.serialization import Configurable
from mirrored.variables import NonRevertibleVariable

__all__ = [
    "SeedGenerator", "beta", "binomial", "categorical", "dropout", "gamma", "normal", "randint", "shuffle",
    "truncated_normal", "uniform",
]  # fmt: skip

_GAMMA_TRIES = 8  # over 95% of tries are accepted, so all of these fail less than once in 10^10
_GAMMA_KEYS = 4
_MANY_CLASSES = 1 << 12
_CACHED_SCORES = 1 << 22  # about as many scores as fit in a GPU's cache


def _first_key(seed: Any, purpose: bytes = b"") -> Tensor:
    """Hash a seed into a key. Keys count up from it, so the seeds 1 and 2 would otherwise give overlapping runs."""
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"A seed must be an integer, a SeedGenerator or None, but got {seed!r}.")
    digest = hashlib.blake2b(str(int(seed)).encode(), digest_size=8, person=purpose).digest()
    return constant(int.from_bytes(digest, signed=True), "int64")


class SeedGenerator(Configurable):
    """A source of random keys, to pass as `seed`. It gives new numbers at each call, even in a compiled step.

    Its state is a variable, which the step advances. With `seed=None`, it starts from `utils.set_random_seed`'s
    sequence.
    """

    def __init__(self, seed: int | None = None, name: str | None = None) -> None:
        self.seed = seed
        self.name = name
        self.state = NonRevertibleVariable(
            _first_key(seeds.next_seed() if seed is None else seed), name="seed_generator_state"
        )

    def next(self) -> Tensor:
        """Return an unused key, and advance the state."""
        key = self.state.value
        self.state.assign(key + 1)
        return key


Seed = SeedGenerator | int | Tensor | None  # a tensor is the first of as many int64 keys as a draw takes

_global = SeedGenerator()
seeds.on_reset(lambda seed: _global.state.assign(_first_key(seed, b"global")))


def next_keys(seed: Seed, count: int = 1) -> list[Tensor]:
    """The keys for that many independent draws."""
    if isinstance(seed, Tensor):
        return [seed + i for i in range(count)]
    source = _global if seed is None else seed
    return [source.next() if isinstance(source, SeedGenerator) else _first_key(source) + i for i in range(count)]


def _draw(shape: Any, seed: Seed, count: int = 1) -> list[Tensor]:
    return [elementwise.uniform(key, to_ints(shape)) for key in next_keys(seed, count)]


def _scaled(x: Tensor, scale: Any, offset: Any, dtype: Any) -> Tensor:
    dtype = dtypes.standardize(dtype or "float32")
    if not dtypes.is_float(dtype):
        raise ValueError(f"This distribution needs a float dtype, not {dtype}. For integers, use `randint`.")
    return ops.cast(ops.cast(x, dtypes.widened(dtype)) * scale + offset, dtype)


def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Seed = None) -> Tensor:
    """Uniform floats from `minval` up to `maxval`, each with 24 random bits, by default in float32."""
    return _scaled(_draw(shape, seed)[0], maxval - minval, minval, dtype)


def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Seed = None) -> Tensor:
    """Normal floats, by default in float32. `mean` and `stddev` may be tensors that broadcast to `shape`."""
    radius, angle = _draw(shape, seed, 2)  # Box and Muller's transform
    return _scaled(ops.sqrt(-2 * ops.log(1 - radius)) * ops.cos(2 * math.pi * angle), stddev, mean, dtype)


def truncated_normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Seed = None) -> Tensor:
    """Normal, but never more than two standard deviations from the mean."""
    target = (2 * _draw(shape, seed)[0] - 1) * math.erf(math.sqrt(2))
    z = target * (math.sqrt(math.pi) / 2)
    for _ in range(5):  # Newton's method inverts erf to float32's precision in this range
        z = z + (target - ops.erf(z)) * ops.exp(z * z) * (math.sqrt(math.pi) / 2)
    return _scaled(ops.clip(z * math.sqrt(2), -2, 2), stddev, mean, dtype)


def randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Seed = None) -> Tensor:
    """Integers from `minval` up to, but not including, `maxval`."""
    if dtypes.is_float(dtypes.standardize(dtype)):
        raise ValueError(f"randint needs an integer dtype, not {dtype}. For floats, use `uniform`.")
    least, most = np.iinfo(dtypes.standardize(dtype)).min, np.iinfo(dtypes.standardize(dtype)).max
    bounds = ((minval, 0), (maxval, 1))
    if any(isinstance(x, int | np.integer) and not least <= int(x) - excess <= most for x, excess in bounds):
        raise ValueError(f"randint cannot give integers from {minval} to {maxval} as {dtype}. Pass a wider `dtype`.")
    high, low = (ops.cast(part, "float64") for part in _draw(shape, seed, 2))  # each has 24 random bits
    start, stop = ops.cast(minval, "int64"), ops.cast(maxval, "int64")
    return ops.cast(start + ops.cast((high + low * 2.0**-24) * (stop - start), "int64"), dtype)


def _log_gamma(shape: Any, alpha: Any, key: Tensor) -> Tensor:
    """The logarithms of gamma variates, by Marsaglia and Tsang's rejection method with a fixed number of tries."""
    tries, alpha = (*to_ints(shape), _GAMMA_TRIES), ops.expand_dims(ops.cast(alpha, "float64"), -1)
    require(alpha > 0, alpha, "The parameters of a gamma or beta distribution must be positive, but got {value}.")
    d = alpha + 2 / 3  # for alpha + 1, since the method needs 1 or more
    z, u = normal(tries, dtype="float64", seed=key), 1 - uniform(tries, dtype="float64", seed=key + 2)
    v = ops.maximum(1 + z / ops.sqrt(9 * d), 1e-30) ** 3
    first = ops.argmax(ops.log(u) < z * z / 2 + d - d * v + d * ops.log(v), -1, keepdims=True)
    accepted = ops.sum(ops.where(ops.arange(_GAMMA_TRIES) == first, ops.log(d * v), 0), -1)
    return accepted + ops.log(1 - uniform(shape, dtype="float64", seed=key + 3)) / alpha[..., 0]


def gamma(shape: Any, alpha: Any, dtype: Any = None, seed: Seed = None) -> Tensor:
    """Gamma-distributed floats with a scale of 1. `alpha` may be a tensor that broadcasts to `shape`."""
    return _scaled(ops.exp(_log_gamma(shape, alpha, next_keys(seed, _GAMMA_KEYS)[0])), 1, 0, dtype)


def beta(shape: Any, alpha: Any, beta: Any, dtype: Any = None, seed: Seed = None) -> Tensor:
    """Beta-distributed floats from 0 to 1. The parameters may be tensors that broadcast to `shape`."""
    key = next_keys(seed, 2 * _GAMMA_KEYS)[0]
    return _scaled(ops.sigmoid(_log_gamma(shape, alpha, key) - _log_gamma(shape, beta, key + _GAMMA_KEYS)), 1, 0, dtype)


def binomial(shape: Any, counts: Any, probabilities: Any, dtype: Any = None, seed: Seed = None) -> Tensor:
    """The number of successes in `counts` trials with those `probabilities`, by default as float32.

    Both may be tensors that broadcast to `shape`. Counts must be below 2 ** 31.
    """
    left, chance = ops.floor(ops.cast(counts, "float64")), ops.cast(probabilities, "float64")
    require((left >= 0) & (left < 2**31), left, "binomial needs counts from 0 to 2 ** 31 - 1, but got {value}.")
    require((chance >= 0) & (chance <= 1), chance, "binomial needs probabilities from 0 to 1, but got {value}.")
    rounds = 31 if left.data is None else int(left.data.max(initial=0)).bit_length()
    successes = ops.zeros(shape, "float64")
    # A trial succeeds if its uniform number is below the chance. The median of those settles half of the trials.
    for key in next_keys(seed, 2 * _GAMMA_KEYS * rounds)[:: 2 * _GAMMA_KEYS]:
        half = ops.ceil(left / 2)
        middle = beta(shape, ops.maximum(half, 1), left + 1 - half, "float64", key)
        is_below = middle < chance
        successes = successes + ops.where(is_below, half, 0)
        left = ops.where(is_below, left - half, ops.maximum(half - 1, 0))
        chance = ops.where(is_below, (chance - middle) / (1 - middle), chance / middle)
    return ops.cast(successes, dtype or "float32")


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Seed = None) -> Tensor:
    """Sample `(batch, num_samples)` class indices from the softmax of `(batch, classes)` logits."""
    scores = widen(ops.expand_dims(logits, -2))
    (draws,) = _draw((*scores.shape[:-2], num_samples, scores.shape[-1]), seed)
    noisy = scores - ops.log(-ops.log(draws))  # the Gumbel-max trick
    if compiling() and not is_general() and noisy.shape[-1] >= _MANY_CLASSES and noisy.size <= _CACHED_SCORES:
        # Fused into the argmax, a row's noise would come from one thread block. Its own kernel uses the whole GPU.
        noisy = emit(elementwise.CAST, [noisy], dtype=noisy.dtype, alone=True)
    return ops.cast(ops.argmax(noisy, axis=-1), dtype)


def shuffle(x: Any, axis: int = 0, seed: Seed = None) -> Tensor:
    """`x` with its slices along `axis` in a random order."""
    x = to_tensor(x)
    order = ops.argsort(randint((x.shape[axis],), 0, 2**47, "int64", seed))
    return indexing.take(x, order, axis, checked=True)


def dropout(inputs: Any, rate: Any, noise_shape: Sequence[int | None] | None = None, seed: Seed = None) -> Tensor:
    """Zero each element with probability `rate`, and scale the others up to keep the mean.

    The choice is shared along axes where `noise_shape` has a 1. None there stands for the input's size.
    """
    x = to_tensor(inputs)
    if isinstance(rate, int | float) and not 0 <= rate <= 1:
        raise ValueError(f"The dropout rate must be from 0 to 1, but got {rate}.")
    given = x.shape if noise_shape is None else noise_shape
    pairs = list(zip(reversed(given), reversed(x.shape), strict=False))[::-1]
    if len(given) > x.ndim or any(wanted not in (None, 1, size) for wanted, size in pairs):
        raise ValueError(f"noise_shape {tuple(given)} does not broadcast to the input's shape {x.shape}.")
    (draws,) = _draw([size if wanted is None else wanted for wanted, size in pairs], seed)
    wide = widen(x)
    gain = ops.divide_no_nan(1, ops.cast(1 - rate, wide.dtype))
    return rounded_like(ops.where(draws >= rate, wide * gain, 0), x)
