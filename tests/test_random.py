import math

import numpy as np
import pytest

from mirrored import random, seeds
from tests.helpers import compiled

COUNT = 40_000
erf = np.vectorize(math.erf)


@pytest.mark.parametrize(
    ("draw", "cumulative"),
    [
        (lambda: random.uniform([COUNT], -1, 3), lambda x: (x + 1) / 4),
        (lambda: random.normal([COUNT], 1, 2), lambda x: (1 + erf((x - 1) / 8**0.5)) / 2),
        (lambda: random.truncated_normal([COUNT]), lambda x: (1 + erf(x / 2**0.5) / erf(2**0.5)) / 2),
        (lambda: random.randint([COUNT], -(2**30), 2**30), lambda x: x / 2**31 + 0.5),
    ],
)
def test_distributions(draw, cumulative):
    levels = cumulative(np.sort(draw().numpy()))
    assert 0 <= levels[0] < 1e-3
    assert 1 - 1e-3 < levels[-1] <= 1
    assert np.abs(levels - np.arange(COUNT) / COUNT).max() < 2 / math.sqrt(COUNT)  # Kolmogorov and Smirnov


def test_discrete_distributions():
    chances = np.array([[0.1, 0.6, 0.3], [0.5, 0.25, 0.25]])
    found = [np.bincount(row) / COUNT for row in random.categorical(np.log(chances), COUNT).numpy()]
    np.testing.assert_allclose(found, chances, atol=0.01)
    np.testing.assert_allclose(np.bincount(random.randint([COUNT], -2, 2) + 2) / COUNT, [0.25] * 4, atol=0.01)


def test_seeds():
    def twice(seed):
        return [random.normal([4], seed=seed).numpy().tolist() for _ in range(2)]

    first, second = twice(random.SeedGenerator(1))
    assert first != second
    assert twice(random.SeedGenerator(1)) == [first, second]
    assert twice(1) == [first, first]
    assert second not in twice(random.SeedGenerator(2))
    seeds.set_random_seed(5)
    unseeded = twice(None)
    seeds.set_random_seed(5)
    assert twice(None) == unseeded != twice(None)


@pytest.mark.parametrize("count", [1, 3])
def test_compiled_steps_draw_what_eager_calls_do(backend, count):
    def noisy(x):
        return random.dropout(x + random.normal(x.shape) + random.truncated_normal(x.shape), 0.5)

    x = np.ones((7, 5), "float32")
    expected = [noisy(x).numpy() for _ in range(2)]
    seeds.set_random_seed(0)
    found = [compiled(noisy, x, backend=backend, count=count) for _ in range(2)]
    np.testing.assert_allclose(found, expected, atol=3e-5)


def test_dropout():
    y = random.dropout(np.ones((200, 3, 100), "float16"), 0.2, (None, 1, None)).numpy()
    assert y.dtype == "float16"
    assert set(np.unique(y)) == {0, 1.25}
    assert (y == y[:, :1]).all()
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.01)
    assert not random.dropout(y, 1).numpy().any()
    with pytest.raises(ValueError, match="noise_shape"):
        random.dropout(y, 0.2, (2, 100))
