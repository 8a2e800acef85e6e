"""`mirrored.random` on Keras's seeds, which are two integers: the seed itself, and a count of its draws."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from keras.src.backend.common import standardize_dtype
from keras.src.random.seed_generator import SeedGenerator, draw_seed, make_default_seed

from mirrored import ops, random
from mirrored.graph.tensor import Tensor

__all__ = ["SeedGenerator", "draw_seed", "make_default_seed"]

_KEYS_A_DRAW = 256  # the most keys that one of our random functions consumes
_SPREAD = 2**31 - 1


def seed_dtype() -> str:
    """The dtype of Keras's seed state. It matches our keys, so that kernels read it with no cast."""
    return "int64"


def first_key(seed: Any) -> Tensor:
    """Convert a Keras seed to our key. The multiplier is large and odd, so different seeds' keys stay apart."""
    pair = ops.cast(draw_seed(seed), "int64")
    return pair[0] * _SPREAD + pair[1] * _KEYS_A_DRAW


def seeded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap one of our random functions to take Keras's seeds and dtypes."""
    signature = inspect.signature(function)

    @wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments["seed"] = first_key(bound.arguments["seed"])
        if "dtype" in bound.arguments:
            bound.arguments["dtype"] = standardize_dtype(bound.arguments["dtype"])
        return function(**bound.arguments)

    return draw


beta = seeded(random.beta)
binomial = seeded(random.binomial)
categorical = seeded(random.categorical)
dropout = seeded(random.dropout)
gamma = seeded(random.gamma)
normal = seeded(random.normal)
randint = seeded(random.randint)
shuffle = seeded(random.shuffle)
truncated_normal = seeded(random.truncated_normal)
uniform = seeded(random.uniform)
