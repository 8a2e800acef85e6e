"""`mirrored.random` on Keras's seeds, which are two integers: the seed itself, and a count of its draws."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from keras.src.backend.common import standardize_dtype
from keras.src.random.seed_generator import SeedGenerator, draw_seed, make_default_seed

from mirrored import ops, random
from mirrored.graph import dtypes
from mirrored.graph.tables import table
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import to_ints
from mirrored.runtime.initial_values import Normal, Recipe, Uniform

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


class RecipeSeed(int):
    """An integer seed that asks a draw for its recipe, in place of its numbers, wherever there is one."""


def seeded(function: Callable[..., Tensor], recipe_of: Callable[..., Recipe] | None = None) -> Callable[..., Any]:
    """Wrap one of our random functions to take Keras's seeds and dtypes.

    An integer seed, which Keras's initializers use, gives the same numbers at every call. With `recipe_of`, such
    numbers are those of a recipe, so that the devices can generate a large variable's own, shard by shard.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Tensor | Recipe:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given, seed = bound.arguments, bound.arguments["seed"]
        if "dtype" in given:
            given["dtype"] = standardize_dtype(given["dtype"])
        if recipe_of and (recipe := _recipe(recipe_of, *given.values())):
            shape, dtype = to_ints(given["shape"]), given["dtype"]
            return recipe if isinstance(seed, RecipeSeed) else table(shape, dtype, lambda: recipe.array(shape, dtype))
        return function(**given | {"seed": first_key(seed)})

    return draw


def _recipe(recipe_of: Callable[..., Recipe], shape: Any, a: Any, b: Any, dtype: str, seed: Any) -> Recipe | None:
    """The recipe of a draw of floats whose seed and two parameters are plain numbers."""
    is_plain = isinstance(seed, int) and isinstance(a, int | float) and isinstance(b, int | float)
    return recipe_of(seed % 2**64, float(a), float(b)) if is_plain and dtypes.is_float(dtype) else None


beta = seeded(random.beta)
binomial = seeded(random.binomial)
categorical = seeded(random.categorical)
dropout = seeded(random.dropout)
gamma = seeded(random.gamma)
normal = seeded(random.normal, Normal)
randint = seeded(random.randint)
shuffle = seeded(random.shuffle)
truncated_normal = seeded(random.truncated_normal, partial(Normal, truncated=True))
uniform = seeded(random.uniform, Uniform)
